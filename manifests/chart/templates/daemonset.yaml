{{- $mode := include "imexd.mode" . }}
{{- $held := include "imexd.hasHolder" . | empty | not }}
{{- $nativeSidecars := semverCompare ">=1.29.0-0" .Capabilities.KubeVersion.Version }}
{{- $claims := eq $mode "draClaim" | ternary (dict "claims" (list (dict "name" "imex"))) dict }}
{{- $imexResources := merge dict $claims (.Values.resources | default dict) }}
{{- $ownResources := include "imexd.supervisorResources" . | fromYaml }}
{{- /* IMEX lives as long as this container, so it has no probe. */}}
{{- $holder := merge (dict "name" "imex" "command" (list "imexd" "hold") "resources" $imexResources) (include "imexd.container" . | fromYaml) }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "imexd.fullname" . }}
  namespace: {{ include "imexd.namespace" . | quote }}
  labels: {{- include "imexd.labels" . | nindent 4 }}
  {{- $guard := include "imexd.guarded" . | empty | ternary dict (dict "imexd/upgrade-guard" "true") }}
  {{- with merge $guard (.Values.annotations | default dict) }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  selector:
    matchLabels: {{- include "imexd.selector" . | nindent 6 }}
  updateStrategy:
    type: {{ .Values.updateStrategy.type }}
    {{- if eq .Values.updateStrategy.type "RollingUpdate" }}
    rollingUpdate:
      maxUnavailable: {{ .Values.updateStrategy.maxUnavailable }}
      maxSurge: 0  # a kernel runs one IMEX
    {{- end }}
  {{- with .Values.minReadySeconds }}
  minReadySeconds: {{ int . }}
  {{- end }}
  template:
    metadata:
      {{- $domain := dict "resource.nvidia.com/computeDomain" (.Values.domain | default .Release.Name) }}
      {{- if or .Values.observe (include "imexd.domainFromClaim" .) }}{{ $domain = dict }}{{ end }}
      {{- /* Marks the pods whose supervisor can take a new image while IMEX runs on. */}}
      {{- $shape := $held | ternary (dict "imexd/holder" "true") dict }}
      labels: {{- merge $domain $shape (include "imexd.selector" . | fromYaml) .Values.podLabels .Values.labels | toYaml | nindent 8 }}
      annotations: {{- merge dict (.Values.podAnnotations | default dict) (dict "kubectl.kubernetes.io/default-container" "imexd") | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "imexd.serviceAccount" . }}
      {{- if .Values.observe }}
      automountServiceAccountToken: false
      {{- end }}
      {{- with include "imexd.priorityClass" . }}
      priorityClassName: {{ . }}
      {{- end }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ int .Values.terminationGracePeriodSeconds }}
      securityContext: {{- mergeOverwrite (dict "seccompProfile" (dict "type" "RuntimeDefault")) .Values.podSecurityContext | toYaml | nindent 8 }}
      {{- range $key := list "imagePullSecrets" "tolerations" "hostNetwork" "hostPID" "hostIPC" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- if .Values.hostNetwork }}
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- with .Values.runtimeClassName | default (eq $mode "runtimeClass" | ternary "nvidia" "") }}
      runtimeClassName: {{ . }}
      {{- end }}
      {{- with include "imexd.nodeSelector" . }}
      nodeSelector: {{- . | nindent 8 }}
      {{- end }}
      affinity: {{- include "imexd.affinity" .Values.affinity | nindent 8 }}
      {{- if eq $mode "draClaim" }}
      resourceClaims:
        - name: imex
          resourceClaimTemplateName: {{ required "set nvidia.resourceClaimTemplateName" .Values.nvidia.resourceClaimTemplateName }}
      {{- end }}
      initContainers:
        {{- if .Values.simulate }}
        - name: simulator
          {{- include "imexd.runsImage" . | nindent 10 }}
          command: [python, -m, imexd.sim, /driver-root]
          volumeMounts:
            - {name: driver-root, mountPath: /driver-root}
        {{- end }}
        {{- with .Values.initContainers }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        {{- if $held }}
        # The kubelet rewrites its own hosts file at each container start, so the pod uses a copy.
        - name: imexd-hosts
          {{- include "imexd.runsImage" . | nindent 10 }}
          command: [cp, /etc/hosts, /run/imexd/hosts]
          resources: {{- toYaml $ownResources | nindent 12 }}
          volumeMounts:
            - {name: state, mountPath: /run/imexd}
        {{- if $nativeSidecars }}
        {{- set $holder "restartPolicy" "Always" | list | toYaml | nindent 8 }}
        {{- end }}
        {{- end }}
      containers:
        - name: imexd
          command: [imexd, {{ .Values.observe | empty | ternary "run" "observe" }}]
          {{- with .Values.extraArgs }}
          args: {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- include "imexd.container" . | nindent 10 }}
          resources: {{- or $held .Values.observe | empty | not | ternary (merge dict $claims $ownResources) $imexResources | toYaml | nindent 12 }}
          ports:
            {{- if not .Values.observe }}
            - {name: imex, containerPort: {{ .Values.imex.serverPort }}}
            - {name: imex-command, containerPort: {{ .Values.imex.commandPort }}}
            {{- end }}
            {{- if include "imexd.http" . }}
            - {name: http, containerPort: {{ .Values.http.port }}}
            {{- end }}
          {{- range $kind, $route := dict "startup" "/startupz" "readiness" "/readyz" "liveness" "/healthz" }}
          {{ $kind }}Probe:
            {{- if eq $.Values.probes.type "http" }}
            httpGet: {path: {{ $route }}, port: http}
            {{- else if or (eq $kind "startup") (not $held) }}
            exec: {command: [imexd, probe, {{ $kind }}]}
            {{- else }}
            # While `ready` is dated later than now, the holder vouches for it: no need for Python.
            exec: {command: [sh, -c, "[ /run/imexd/ready -nt /proc/self ] || exec imexd probe {{ $kind }}"]}
            {{- end }}
            {{- range $key, $value := get $.Values.probes $kind }}
            {{ $key }}: {{ int $value }}
            {{- end }}
          {{- end }}
        {{- if and $held (not $nativeSidecars) }}
        {{- list $holder | toYaml | nindent 8 }}
        {{- end }}
        {{- with .Values.sidecars }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      volumes:
        - name: state
          emptyDir: {medium: Memory, sizeLimit: {{ .Values.stateVolume.sizeLimit }}}
        {{- if .Values.observe }}
        - name: driver-root
          hostPath: {path: {{ quote .Values.nvidia.driverRoot }}, type: Directory}
        - name: imex-config
          hostPath: {path: /etc/nvidia-imex, type: Directory}
        {{- else }}
        # IMEX waits for the importers that its persist.dat lists. A reboot ends their imports.
        - name: imex-run
          emptyDir: {medium: Memory}
        {{- if eq $mode "hostRoot" }}
        - name: driver-root
          hostPath: {path: {{ quote .Values.nvidia.driverRoot }}, type: Directory}
        - name: dev
          hostPath: {path: {{ quote .Values.nvidia.devRoot }}, type: Directory}
        {{- else if .Values.simulate }}
        - name: driver-root
          emptyDir: {}
        {{- end }}
        {{- end }}
        {{- with include "imexd.historyHostPath" . }}
        - name: imexd-history
          hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
        {{- end }}
        {{- with .Values.imex.tls.secretName }}
        - name: tls
          secret: {secretName: {{ quote . }}, defaultMode: 256}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
