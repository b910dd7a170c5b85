{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "imexd.serviceAccount" . }}
  namespace: {{ include "imexd.namespace" . | quote }}
  labels: {{- include "imexd.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- if and .Values.rbac.create (not .Values.observe) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "imexd.fullname" . }}
  namespace: {{ include "imexd.namespace" . | quote }}
  labels: {{- include "imexd.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "imexd.fullname" . }}
  namespace: {{ include "imexd.namespace" . | quote }}
  labels: {{- include "imexd.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "imexd.fullname" . }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "imexd.serviceAccount" . }}
    namespace: {{ include "imexd.namespace" . | quote }}
{{- end }}
