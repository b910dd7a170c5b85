{{- if and (include "imexd.guarded" .) (ne (int .Values.allowDisruptionInRevision) .Release.Revision) }}
{{- with include "imexd.disruptions" . }}
{{- fail (printf "upgradeGuard refuses this upgrade, and nothing has changed:%s\nIf a value was left out by mistake, pass it again. Otherwise drain those nodes of jobs, and repeat with --set allowDisruptionInRevision=%d" . $.Release.Revision) }}
{{- end }}
{{- end }}
