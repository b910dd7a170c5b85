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

{{- define "imexd.mode" -}}
{{ .Values.simulate | ternary "simulate" .Values.nvidia.mode }}
{{- end }}

{{- define "imexd.http" -}}
{{ if or .Values.http.enabled .Values.podMonitor.enabled (eq .Values.probes.type "http") }}on{{ end }}
{{- end }}

{{/* Root owns /etc/hosts, so it needs no capability. Only `privileged` opens a hostPath's devices. */}}
{{- define "imexd.securityContext" -}}
{{- $context := dict "readOnlyRootFilesystem" true }}
{{- if or (eq (include "imexd.mode" .) "hostRoot") .Values.securityContext.privileged }}
{{- $_ := set $context "privileged" true }}
{{- else }}
{{- $_ := set $context "allowPrivilegeEscalation" false }}
{{- $_ := set $context "capabilities" (dict "drop" (list "ALL")) }}
{{- end }}
{{- mergeOverwrite $context .Values.securityContext | toYaml }}
{{- end }}

{{/* Every variable with a plain value, as a map. */}}
{{- define "imexd.settings" -}}
{{- $mode := include "imexd.mode" . }}
{{- $config := dict "SERVER_PORT" .Values.imex.serverPort "IMEX_CMD_PORT" .Values.imex.commandPort }}
{{- range $key, $_ := $config }}
{{- if hasKey $.Values.imex.config $key }}
{{- fail (printf "set imex.serverPort or imex.commandPort, not imex.config.%s" $key) }}
{{- end }}
{{- end }}
{{- if .Values.imex.tls.secretName }}
{{- $config = merge $config (dict "IMEX_ENABLE_AUTH_ENCRYPTION" 1 "IMEX_AUTH_ENCRYPTION_MODE" "SSL_TLS" "IMEX_AUTH_SOURCE" "FILE") }}
{{- range $side := list "SERVER" "CLIENT" }}
{{- range $part, $file := dict "KEY" "tls.key" "CERT" "tls.crt" "CERT_AUTH" "ca.crt" }}
{{- $_ := set $config (printf "IMEX_%s_%s" $side $part) (printf "/etc/imexd/tls/%s" $file) }}
{{- end }}
{{- end }}
{{- end }}
{{- range $key, $value := .Values.imex.config }}
{{- $_ := set $config $key $value }}
{{- end }}
MAX_NODES_PER_IMEX_DOMAIN: {{ .Values.slots | quote }}
IMEXD_PEERS: pods
IMEXD_NODES_FILE: /run/imexd/nodes_config.cfg
IMEXD_ADDRESSING: {{ .Values.addressing }}
IMEXD_READY_WHEN: {{ .Values.readyWhen }}
IMEXD_EXPECT_FABRIC: {{ .Values.expectFabric | quote }}
IMEXD_LOG_LEVEL: {{ .Values.logLevel }}
IMEXD_TERMINATION_LOG: {{ .Values.terminationMessagePath | quote }}
{{- range $key, $value := $config }}
IMEXD_SET_{{ $key }}: {{ include "imexd.text" $value | quote }}
{{- end }}
{{- if include "imexd.http" . }}
IMEXD_HTTP: "[$(POD_IP)]:{{ .Values.http.port }}"
{{- end }}
{{- if eq $mode "runtimeClass" }}
NVIDIA_VISIBLE_DEVICES: all
NVIDIA_DRIVER_CAPABILITIES: compute,utility
{{- else }}
NVIDIA_VISIBLE_DEVICES: void
{{- end }}
{{- if has $mode (list "hostRoot" "simulate") }}
IMEXD_DRIVER_ROOT: /driver-root
{{- end }}
{{- end }}
