{{- /* GKE admits critical pods outside kube-system only where a quota names their class. */}}
{{- $onGke := or (contains "gke" .Capabilities.KubeVersion.Version) (.Capabilities.APIVersions.Has "networking.gke.io/v1") }}
{{- $wanted := kindIs "bool" .Values.priorityClassQuota | ternary .Values.priorityClassQuota $onGke }}
{{- if and $wanted (hasPrefix "system-" (include "imexd.priorityClass" .)) }}
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ include "imexd.fullname" . }}
  namespace: {{ include "imexd.namespace" . | quote }}
  labels: {{- include "imexd.labels" . | nindent 4 }}
spec:  # it sets no limit
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ .Values.priorityClassName }}]}
{{- end }}
