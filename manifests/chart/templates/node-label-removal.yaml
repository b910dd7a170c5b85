{{- /* The pods lose their rights together with the release, too early to take their labels off. */}}
{{- $wasOn := contains `"name":"IMEXD_LABEL_NODE"` (include "imexd.installed" .) }}
{{- if and .Values.rbac.create (or .Values.labelNode $wasOn) }}
{{- $namespace := include "imexd.namespace" . }}
{{- $name := printf "%s-unlabel" (include "imexd.fullname" . | trunc 55) }}
{{- $role := printf "%s.%s" $name $namespace }}
{{- $hook := dict "helm.sh/hook" (.Values.labelNode | empty | ternary "post-upgrade" "post-delete") "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded,hook-failed" | toJson }}
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}, namespace: {{ quote $namespace }}, annotations: {{ $hook }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $role }}, annotations: {{ $hook }}}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $role }}, annotations: {{ $hook }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote $namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  annotations: {{ set (fromJson $hook) "helm.sh/hook-weight" "1" | toJson }}
spec:
  backoffLimit: 3
  template:
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      {{- include "imexd.jobPlacement" . | nindent 6 }}
      containers:
        - name: unlabel
          image: {{ include "imexd.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python, -m, imexd.report.unlabel]
          resources: {{ include "imexd.supervisorResources" . | fromYaml | toJson }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
{{- end }}
