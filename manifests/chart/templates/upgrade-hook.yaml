{{- $hook := .Values.upgradeHook | default dict }}
{{- if and $hook.enabled (not .Values.observe) }}
{{- $namespace := include "imexd.namespace" . }}
{{- $name := printf "%s-upgrade" (include "imexd.fullname" . | trunc 55) }}
{{- $labels := include "imexd.labels" . | fromYaml | toJson }}
{{- /* Only the Job is a hook. It may outlast Helm's timeout, and must keep its rights until then. */}}
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}, namespace: {{ quote $namespace }}, labels: {{ $labels }}}
{{- if .Values.rbac.create }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $name }}, namespace: {{ quote $namespace }}, labels: {{ $labels }}}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, patch]}
  - {apiGroups: [apps], resources: [daemonsets, controllerrevisions], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}, namespace: {{ quote $namespace }}, labels: {{ $labels }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote $namespace }}}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{ $labels }}
  annotations:
    helm.sh/hook: post-upgrade,post-rollback
    helm.sh/hook-delete-policy: before-hook-creation
    argocd.argoproj.io/hook: PostSync
    argocd.argoproj.io/hook-delete-policy: BeforeHookCreation
spec:
  # A failed wave has been put back, and must not be tried again. An evicted Job carries on.
  backoffLimit: 0
  podFailurePolicy:
    rules:
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}
  # For an image that cannot be pulled: Argo CD would wait for ever. 12 waves are 2,000 racks.
  activeDeadlineSeconds: {{ mul 12 (add 60 (int ($hook.timeout | default 300))) }}
  ttlSecondsAfterFinished: 86400
  template:
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      {{- include "imexd.jobPlacement" . | nindent 6 }}
      containers:
        - name: upgrade
          image: {{ include "imexd.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [imexd, upgrade]
          args:
            - --namespace={{ $namespace }}
            - --daemonset={{ include "imexd.fullname" . }}
            - --timeout={{ int ($hook.timeout | default 300) }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
{{- end }}
