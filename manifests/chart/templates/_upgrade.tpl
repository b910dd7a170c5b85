{{/* This release's DaemonSet as the cluster has it, under whatever name. Empty when offline. */}}
{{- define "imexd.installed" -}}
{{- $found := dict }}
{{- if .Release.IsUpgrade }}
{{- range $namespace := list .Release.Namespace (include "imexd.namespace" .) | uniq }}
{{- range (lookup "apps/v1" "DaemonSet" $namespace "").items }}
{{- $owner := list (dig "metadata" "annotations" "meta.helm.sh/release-name" "" .) (dig "metadata" "annotations" "meta.helm.sh/release-namespace" "" .) }}
{{- $isImexd := eq (first .spec.template.spec.containers).name "imexd" }}
{{- $isOurs := deepEqual $owner (list $.Release.Name $.Release.Namespace) }}
{{- /* Argo CD applies the rendered chart, so Helm has not marked it. */}}
{{- if not (first $owner) }}{{ $isOurs = eq (dig "spec" "selector" "matchLabels" "app.kubernetes.io/instance" "" .) $.Release.Name }}{{ end }}
{{- if and $isImexd $isOurs }}{{ $found = . }}{{ end }}
{{- end }}
{{- end }}
{{- end }}
{{- toJson $found }}
{{- end }}

{{/* An upgrade that forgets its values must not also forget the guard. */}}
{{- define "imexd.guarded" -}}
{{- if kindIs "bool" .Values.upgradeGuard }}{{ if .Values.upgradeGuard }}true{{ end }}
{{- else }}{{ include "imexd.installed" . | fromJson | dig "metadata" "annotations" "imexd/upgrade-guard" "" }}
{{- end }}
{{- end }}

{{/* What the members of a rack must agree on, from a pod template. */}}
{{- define "imexd.terms" -}}
{{- $env := dict }}
{{- range (first .spec.containers).env }}{{ $_ := set $env .name .value }}{{ end -}}
domain: {{ get .metadata.labels "resource.nvidia.com/computeDomain" | default $env.COMPUTE_DOMAIN_UUID | quote }}
nvidia.resourceClaimTemplateName: {{ (.spec.resourceClaims | default (list dict) | first).resourceClaimTemplateName | quote }}
slots: {{ quote $env.MAX_NODES_PER_IMEX_DOMAIN }}
addressing: {{ quote $env.IMEXD_ADDRESSING }}
imex.serverPort: {{ quote $env.IMEXD_SET_SERVER_PORT }}
imex.commandPort: {{ quote $env.IMEXD_SET_IMEX_CMD_PORT }}
imex.tls: {{ eq (toString $env.IMEXD_SET_IMEX_ENABLE_AUTH_ENCRYPTION) "1" | ternary "on" "off" | quote }}
{{- end }}

{{/* One line for each way in which this upgrade can cost a job. */}}
{{- define "imexd.disruptions" -}}
{{- $old := include "imexd.installed" . | fromJson }}
{{- $hasPods := dig "status" "currentNumberScheduled" 0 $old }}
{{- /* No job depends on an observer. */}}
{{- if and $hasPods (not (has "observe" ((first $old.spec.template.spec.containers).command | default list))) }}
{{- $new := include (print .Template.BasePath "/daemonset.yaml") . | fromYaml }}
{{- $before := $old.spec.template.spec }}
{{- $after := $new.spec.template.spec }}
{{- if not (deepEqual (pick $old.metadata "name" "namespace") (pick $new.metadata "name" "namespace")) }}
- A new name or namespace replaces the DaemonSet, which stops IMEX on every node.
{{- else if ne $before.serviceAccountName $after.serviceAccountName }}
- A new service account leaves the running pods without access to the API server.
{{- end }}
{{- if .Values.observe }}
- observe takes the API server from the running pods, and a pod that is replaced starts no IMEX.
{{- end }}
{{- if eq $new.spec.updateStrategy.type "RollingUpdate" }}
- RollingUpdate replaces every pod that differs from the new template, which restarts its IMEX.
{{- end }}
{{- range $key, $value := $after.nodeSelector }}
{{- if not (deepEqual (pick ($before.nodeSelector | default dict) $key) (dict $key $value)) }}
- nodeSelector is narrower, which stops IMEX at once on every node without {{ $key }}={{ $value }}.
{{- end }}
{{- end }}
{{- $required := list }}
{{- range list $before.affinity $after.affinity }}
{{- $required = append $required (include "imexd.affinity" . | fromYaml).nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution }}
{{- end }}
{{- if not (deepEqual (first $required) (last $required)) }}
- The required node affinity changes, which stops IMEX at once on every node that no longer fits.
{{- end }}
{{- $tolerations := $after.tolerations | default list }}
{{- range $before.tolerations }}
{{- if not (or (has . $tolerations) (has (dict "operator" "Exists") $tolerations) (eq (toString .effect) "NoSchedule")) }}
- The toleration {{ toJson . }} goes, which stops IMEX at once on nodes with a NoExecute taint.
{{- end }}
{{- end }}
{{- $agreed := include "imexd.terms" $old.spec.template | fromYaml }}
{{- range $name, $value := include "imexd.terms" $new.spec.template | fromYaml }}
{{- if and (not $.Values.observe) (ne (toJson $value) (toJson (index $agreed $name))) }}
- {{ $name }} changes from {{ index $agreed $name | default "none" }} to {{ $value | default "none" }}, which splits a rack as soon as one of its pods is replaced.
{{- end }}
{{- end }}
{{- end }}
{{- end }}
