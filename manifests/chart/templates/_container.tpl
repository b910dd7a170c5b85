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

{{/* The variables of `imexd observe`. It takes the rest from the host's IMEX config. */}}
{{- define "imexd.observeSettings" -}}
{{- range $name, $value := dict "channels" .Values.channels "labelNode" .Values.labelNode "nvidia.hostManaged" .Values.nvidia.hostManaged "simulate" .Values.simulate "hostNetwork=false" (not .Values.hostNetwork) "the 0.1 image" (include "imexd.oldImage" .) }}
{{- if $value }}
{{- fail (printf "observe only watches the host's own IMEX, so it cannot go with %s: leave one out" $name) }}
{{- end }}
{{- end }}
IMEXD_PEERS: file
IMEXD_DRIVER_ROOT: /driver-root
{{- end }}

{{/* The variables that only `imexd run` needs. */}}
{{- define "imexd.runSettings" -}}
{{- $mode := include "imexd.mode" . }}
{{- $config := dict "SERVER_PORT" .Values.imex.serverPort "IMEX_CMD_PORT" .Values.imex.commandPort }}
{{- range $key, $_ := $config }}
{{- if hasKey $.Values.imex.config $key }}
{{- fail (printf "set imex.serverPort or imex.commandPort, not imex.config.%s" $key) }}
{{- end }}
{{- end }}
{{- if .Values.imex.tls.secretName }}
{{- $config = merge $config (dict "IMEX_ENABLE_AUTH_ENCRYPTION" 1 "IMEX_AUTH_ENCRYPTION_MODE" "SSL_TLS" "IMEX_AUTH_SOURCE" "FILE") }}
{{- if not (include "imexd.oldImage" .) }}
{{- $_ := set $config "IMEX_SECURITY_TARGET_OVERRIDE" "auto" }}
{{- end }}
{{- range $side := list "SERVER" "CLIENT" }}
{{- range $part, $file := dict "KEY" "tls.key" "CERT" "tls.crt" "CERT_AUTH" "ca.crt" }}
{{- $_ := set $config (printf "IMEX_%s_%s" $side $part) (printf "/etc/imexd/tls/%s" $file) }}
{{- end }}
{{- end }}
{{- end }}
{{- range $name, $value := dict "channels" .Values.channels "nvidia.hostManaged" .Values.nvidia.hostManaged }}
{{- if and $value (ne $mode "hostRoot") }}
{{- fail (printf "%s writes to the host, which mode %s cannot: set nvidia.mode=hostRoot" $name $mode) }}
{{- end }}
{{- end }}
{{- if .Values.nvidia.hostManaged }}
{{- $_ := set $config "IMEX_CMD_UNIX_DOMAIN_PATH" "/driver-root/etc/nvidia-imex/imex_ctrl.sock" }}
{{- end }}
{{- range $key, $value := .Values.imex.config }}
{{- $_ := set $config $key $value }}
{{- end }}
MAX_NODES_PER_IMEX_DOMAIN: {{ .Values.slots | quote }}
IMEXD_PEERS: pods
IMEXD_NODES_FILE: /run/imexd/nodes_config.cfg
IMEXD_ADDRESSING: {{ .Values.addressing }}
{{- range $key, $value := $config }}
IMEXD_SET_{{ $key }}: {{ include "imexd.text" $value | quote }}
{{- end }}
{{- with .Values.channels }}
IMEXD_CHANNELS: {{ join "," . | quote }}
{{- end }}
{{- if .Values.labelNode }}
IMEXD_LABEL_NODE: "true"
{{- end }}
{{- if include "imexd.domainFromClaim" . }}
COMPUTE_DOMAIN_UUID: {{ .Release.Name | quote }}  # the claim's own replaces it
{{- end }}
{{- if has $mode (list "hostRoot" "simulate") }}
IMEXD_DRIVER_ROOT: /driver-root
{{- end }}
{{- end }}

{{/* Every variable with a plain value, as a map. */}}
{{- define "imexd.settings" -}}
{{- include (.Values.observe | empty | ternary "imexd.runSettings" "imexd.observeSettings") . }}
IMEXD_READY_WHEN: {{ .Values.readyWhen }}
IMEXD_EXPECT_FABRIC: {{ .Values.expectFabric | quote }}
IMEXD_LOG_LEVEL: {{ .Values.logLevel }}
IMEXD_TERMINATION_LOG: {{ .Values.terminationMessagePath | quote }}
{{- with .Values.restart }}
IMEXD_RESTART: {{ . }}
{{- end }}
{{- if include "imexd.historyHostPath" . }}
IMEXD_HISTORY_FILE: /var/lib/imexd/history.json
{{- end }}
{{- if include "imexd.http" . }}
IMEXD_HTTP: "[$(POD_IP)]:{{ .Values.http.port }}"
{{- end }}
{{- if eq (include "imexd.mode" .) "runtimeClass" }}
NVIDIA_VISIBLE_DEVICES: all
NVIDIA_DRIVER_CAPABILITIES: compute,utility
{{- else }}
NVIDIA_VISIBLE_DEVICES: void
{{- end }}
{{- end }}

{{- define "imexd.supervisorResources" -}}
{{- $own := dict "requests" (dict "cpu" "100m" "memory" "128Mi") }}
{{- range $name, $limit := dict "cpu" "500m" "memory" "512Mi" }}
{{- if dig "limits" $name "" ($.Values.resources | default dict) }}
{{- $own = mergeOverwrite $own (dict "requests" (dict $name $limit) "limits" (dict $name $limit)) }}
{{- end }}
{{- end }}
{{- .Values.supervisorResources | default $own | toYaml }}
{{- end }}

{{- define "imexd.runsImage" -}}
image: {{ include "imexd.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext: {{- include "imexd.securityContext" . | nindent 2 }}
{{- end }}

{{/* The supervisor names the files and the holder starts IMEX, so both need one view of them. */}}
{{- define "imexd.container" -}}
{{- $mode := include "imexd.mode" . }}
{{- $held := include "imexd.hasHolder" . }}
{{- $stateDir := "/run/imexd" }}
{{- include "imexd.runsImage" . }}
env:
  {{- range $name, $path := dict "NODE_NAME" "spec.nodeName" "POD_NAME" "metadata.name" "POD_NAMESPACE" "metadata.namespace" "POD_UID" "metadata.uid" "POD_IP" "status.podIP" }}
  - name: {{ $name }}
    valueFrom: {fieldRef: {fieldPath: {{ $path }}}}
  {{- end }}
  {{- $settings := include "imexd.settings" . | fromYaml }}
  {{- range .Values.extraEnv }}
  {{- $_ := unset $settings .name }}
  {{- if eq .name "IMEXD_STATE_DIR" }}{{ $stateDir = "$(IMEXD_STATE_DIR)" }}{{ end }}
  {{- end }}
  {{- range $name, $value := $settings }}
  - name: {{ $name }}
    value: {{ quote $value }}
  {{- end }}
  {{- with .Values.extraEnv }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  {{- if $held }}
  - name: IMEXD_HOLDER
    value: {{ $stateDir }}/holder.sock
  {{- end }}
{{- with .Values.extraEnvFrom }}
envFrom: {{- toYaml . | nindent 2 }}
{{- end }}
terminationMessagePath: {{ .Values.terminationMessagePath | quote }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: state, mountPath: /run/imexd}
  {{- if not .Values.observe }}
  - {name: imex-run, mountPath: /var/run/nvidia-imex}
  {{- end }}
  {{- if and $held (not (contains `"mountPath":"/etc/hosts"` (toJson .Values.extraVolumeMounts))) }}
  - {name: state, mountPath: /etc/hosts, subPath: hosts}
  {{- end }}
  {{- if .Values.observe }}
  - {name: driver-root, mountPath: /driver-root, readOnly: true, mountPropagation: HostToContainer}
  # ctl opens the nodes file at the path that the config names.
  - {name: imex-config, mountPath: /etc/nvidia-imex, readOnly: true}
  {{- else if eq $mode "hostRoot" }}
  - {name: driver-root, mountPath: /driver-root, readOnly: {{ not (or .Values.nvidia.hostManaged .Values.channels) }}, mountPropagation: HostToContainer}
  - {name: dev, mountPath: /dev}
  {{- else if .Values.simulate }}
  - {name: driver-root, mountPath: /driver-root}
  {{- end }}
  {{- if include "imexd.historyHostPath" . }}
  - {name: imexd-history, mountPath: /var/lib/imexd}
  {{- end }}
  {{- if .Values.imex.tls.secretName }}
  - {name: tls, mountPath: /etc/imexd/tls, readOnly: true}
  {{- end }}
  {{- with .Values.extraVolumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
