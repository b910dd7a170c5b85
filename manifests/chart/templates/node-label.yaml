{{- $namespace := include "imexd.namespace" . }}
{{- $name := printf "%s.%s.nodes" (include "imexd.fullname" .) $namespace }}
{{- if and .Values.labelNode .Values.rbac.create }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "imexd.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "imexd.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "imexd.serviceAccount" . }}, namespace: {{ quote $namespace }}}
{{- end }}
{{- if and .Values.labelNode .Values.admissionPolicy.enabled }}
---
# RBAC can only grant `patch` on all of every node. This narrows it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "imexd.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: is-imexd
      expression: request.userInfo.username == 'system:serviceaccount:{{ $namespace }}:{{ include "imexd.serviceAccount" . }}'
  variables:
    - name: labels
      expression: object.metadata.?labels.orValue({})
    - name: oldLabels
      expression: oldObject.metadata.?labels.orValue({})
  validations:
    - message: imexd may change only the node that its pod runs on
      expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
        == [oldObject.metadata.name]
    - message: imexd may change nothing of a node but the label imexd/ready
      expression: >-
        (variables.labels.map(k, k) + variables.oldLabels.map(k, k)).all(k,
        k == 'imexd/ready' || variables.labels[?k] == variables.oldLabels[?k])
        && object.?spec == oldObject.?spec
        && object.metadata.?annotations == oldObject.metadata.?annotations
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "imexd.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
