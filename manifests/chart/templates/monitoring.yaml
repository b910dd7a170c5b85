{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "imexd.fullname" . }}
  namespace: {{ include "imexd.namespace" . | quote }}
  labels: {{- merge (include "imexd.labels" . | fromYaml) .Values.podMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "imexd.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - {port: http, path: /metrics, interval: {{ .Values.podMonitor.interval }}}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "imexd.fullname" . }}
  namespace: {{ include "imexd.namespace" . | quote }}
  labels: {{- merge (include "imexd.labels" . | fromYaml) .Values.prometheusRule.labels | toYaml | nindent 4 }}
{{- $runbook := .Values.prometheusRule.runbookUrl | default "docs/monitoring.md" }}
spec: {{- .Files.Get "alerts.yaml" | replace "runbook_url: docs/monitoring.md" (print "runbook_url: " $runbook) | trim | nindent 2 }}
{{- end }}
