{{- define "imexd.name" -}}
{{ .Values.nameOverride | default .Chart.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "imexd.fullname" -}}
{{- $name := include "imexd.name" . }}
{{- $joined := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) }}
{{- .Values.fullnameOverride | default $joined | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "imexd.namespace" -}}
{{ .Values.namespaceOverride | default .Release.Namespace }}
{{- end }}

{{- define "imexd.selector" -}}
app.kubernetes.io/name: {{ include "imexd.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "imexd.labels" -}}
{{- $own := include "imexd.selector" . | fromYaml }}
{{- $_ := set $own "app.kubernetes.io/managed-by" .Release.Service }}
{{- $_ := set $own "app.kubernetes.io/version" .Chart.AppVersion }}
{{- merge $own .Values.labels | toYaml }}
{{- end }}

{{- define "imexd.serviceAccount" -}}
{{- if .Values.serviceAccount.create }}
{{- .Values.serviceAccount.name | default (include "imexd.fullname" .) }}
{{- else }}
{{- required "set serviceAccount.name, or serviceAccount.create" .Values.serviceAccount.name }}
{{- end }}
{{- end }}

{{- define "imexd.image" -}}
{{- with .Values.image }}
{{- if .digest }}{{ .repository }}@{{ .digest }}
{{- else }}{{ .repository }}:{{ include "imexd.text" (.tag | default $.Chart.AppVersion) }}
{{- end }}
{{- end }}
{{- end }}

{{/* Helm reads numbers as floats, and would print 1048576 as 1.048576e+06. */}}
{{- define "imexd.text" -}}
{{ kindIs "string" . | ternary . (int64 .) }}
{{- end }}

{{/* A 0.1 image has no holder, and neither finds a driver nor creates devices. */}}
{{- define "imexd.oldImage" -}}
{{ if regexMatch `^v?0\.1(\.|$)` (toString .Values.image.tag) }}yes{{ end }}
{{- end }}

{{- define "imexd.hasHolder" -}}
{{ if not (or .Values.observe (include "imexd.oldImage" .)) }}yes{{ end }}
{{- end }}

{{/* An observer must never preempt a job. */}}
{{- define "imexd.priorityClass" -}}
{{- $class := .Values.priorityClassName | default "" }}
{{- if not (and .Values.observe (hasPrefix "system-" $class)) }}{{ $class }}{{ end }}
{{- end }}

{{/* The value, if any, that rules out a privileged pod or brings NVIDIA's files in another way. */}}
{{- define "imexd.againstHostRoot" -}}
{{- $context := merge dict (.Values.securityContext | default dict) (.Values.podSecurityContext | default dict) }}
{{- $added := list .Values.extraEnv .Values.extraVolumeMounts .Values.initContainers .Values.sidecars }}
{{- if .Values.runtimeClassName }}runtimeClassName
{{- else if not .Values.hostNetwork }}hostNetwork=false
{{- else if include "imexd.oldImage" . }}the 0.1 image
{{- else if or $context.runAsNonRoot $context.runAsUser (has false (list $context.privileged $context.allowPrivilegeEscalation)) }}the security context
{{- else }}{{ regexFind `NVIDIA_\w+|IMEXD_DRIVER_ROOT|nvidia-smi|/dev/nvidia|"/dev"|/driver-root` (toJson $added) }}
{{- end }}
{{- end }}

{{- define "imexd.mode" -}}
{{- if .Values.simulate }}simulate
{{- else if ne .Values.nvidia.mode "auto" }}{{ .Values.nvidia.mode }}
{{- else if include "imexd.againstHostRoot" . }}runtimeClass
{{- else }}hostRoot
{{- end }}
{{- end }}

{{/* A claim may inject the domain, and the supervisor then labels its own pod. */}}
{{- define "imexd.domainFromClaim" -}}
{{ if and (eq (include "imexd.mode" .) "draClaim") (not .Values.domain) (not (include "imexd.oldImage" .)) }}yes{{ end }}
{{- end }}

{{- define "imexd.historyHostPath" -}}
{{ .Values.historyHostPath | default (and (eq (include "imexd.mode" .) "hostRoot") (not .Values.observe) | ternary "/var/lib/imexd" "") }}
{{- end }}

{{- define "imexd.nodeSelector" -}}
{{- if .Values.nodeSelector }}{{ toYaml .Values.nodeSelector }}
{{- else if not (or .Values.simulate .Values.affinity) }}nvidia.com/gpu.present: "true"
{{- end }}
{{- end }}

{{/* The given affinity, and no node with the label imexd/maintenance. */}}
{{- define "imexd.affinity" -}}
{{- $affinity := deepCopy (. | default dict) }}
{{- $key := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $inService := dict "key" "imexd/maintenance" "operator" "DoesNotExist" }}
{{- $terms := dig "nodeAffinity" $key "nodeSelectorTerms" (list dict) $affinity }}
{{- range $terms }}
{{- $_ := set . "matchExpressions" (append (.matchExpressions | default list) $inService | uniq) }}
{{- end }}
{{- mergeOverwrite $affinity (dict "nodeAffinity" (dict $key (dict "nodeSelectorTerms" $terms))) | toYaml }}
{{- end }}

{{/* For a hook's Job. Tolerating everything, as the DaemonSet does, could put it on a dead node. */}}
{{- define "imexd.jobPlacement" -}}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists}
  {{- range .Values.tolerations }}{{ if .key }}
  - {{ toJson . }}
  {{- end }}{{ end }}
affinity:
  nodeAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100  # the image may be built only for the GPU nodes' CPU
        preference: {matchExpressions: [{key: nvidia.com/gpu.present, operator: Exists}]}
{{- end }}

{{- define "imexd.http" -}}
{{ if or .Values.http.enabled .Values.podMonitor.enabled (eq .Values.probes.type "http") }}on{{ end }}
{{- end }}
