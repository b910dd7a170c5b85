{{- $mode := include "imexd.mode" . }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "imexd.fullname" . }}
  namespace: {{ include "imexd.namespace" . | quote }}
  labels: {{- include "imexd.labels" . | nindent 4 }}
  {{- with .Values.annotations }}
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
      labels: {{- merge $domain (include "imexd.selector" . | fromYaml) .Values.podLabels .Values.labels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "imexd.serviceAccount" . }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ int .Values.terminationGracePeriodSeconds }}
      securityContext: {{- mergeOverwrite (dict "seccompProfile" (dict "type" "RuntimeDefault")) .Values.podSecurityContext | toYaml | nindent 8 }}
      {{- range $key := list "imagePullSecrets" "priorityClassName" "affinity" "tolerations" "hostNetwork" "hostPID" "hostIPC" }}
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
      {{- if .Values.nodeSelector }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      {{- else if not (or .Values.simulate .Values.affinity) }}
      nodeSelector:
        nvidia.com/gpu.present: "true"
      {{- end }}
      {{- if eq $mode "draClaim" }}
      resourceClaims:
        - name: imex
          resourceClaimTemplateName: {{ required "set nvidia.resourceClaimTemplateName" .Values.nvidia.resourceClaimTemplateName }}
      {{- end }}
      {{- if or .Values.simulate .Values.initContainers }}
      initContainers:
        {{- if .Values.simulate }}
        - name: simulator
          image: {{ include "imexd.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python, -m, imexd.sim, /driver-root]
          securityContext: {{- include "imexd.securityContext" . | nindent 12 }}
          volumeMounts:
            - {name: driver-root, mountPath: /driver-root}
        {{- end }}
        {{- with .Values.initContainers }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- end }}
      containers:
        - name: imexd
          image: {{ include "imexd.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [imexd, run]
          {{- with .Values.extraArgs }}
          args: {{- toYaml . | nindent 12 }}
          {{- end }}
          env:
            {{- range $name, $path := dict "NODE_NAME" "spec.nodeName" "POD_NAME" "metadata.name" "POD_NAMESPACE" "metadata.namespace" "POD_UID" "metadata.uid" "POD_IP" "status.podIP" }}
            - name: {{ $name }}
              valueFrom: {fieldRef: {fieldPath: {{ $path }}}}
            {{- end }}
            {{- $settings := include "imexd.settings" . | fromYaml }}
            {{- range .Values.extraEnv }}
            {{- $_ := unset $settings .name }}
            {{- end }}
            {{- range $name, $value := $settings }}
            - name: {{ $name }}
              value: {{ quote $value }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with .Values.extraEnvFrom }}
          envFrom: {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: imex, containerPort: {{ .Values.imex.serverPort }}}
            - {name: imex-command, containerPort: {{ .Values.imex.commandPort }}}
            {{- if include "imexd.http" . }}
            - {name: http, containerPort: {{ .Values.http.port }}}
            {{- end }}
          {{- range $kind, $route := dict "startup" "/startupz" "readiness" "/readyz" "liveness" "/healthz" }}
          {{ $kind }}Probe:
            {{- if eq $.Values.probes.type "http" }}
            httpGet: {path: {{ $route }}, port: http}
            {{- else }}
            exec: {command: [imexd, probe, {{ $kind }}]}
            {{- end }}
            {{- range $key, $value := get $.Values.probes $kind }}
            {{ $key }}: {{ int $value }}
            {{- end }}
          {{- end }}
          {{- $claims := eq $mode "draClaim" | ternary (dict "claims" (list (dict "name" "imex"))) dict }}
          resources: {{- merge $claims (.Values.resources | default dict) | toYaml | nindent 12 }}
          securityContext: {{- include "imexd.securityContext" . | nindent 12 }}
          terminationMessagePath: {{ .Values.terminationMessagePath | quote }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: state, mountPath: /run/imexd}
            - {name: imex-run, mountPath: /var/run/nvidia-imex}
            {{- if eq $mode "hostRoot" }}
            - {name: driver-root, mountPath: /driver-root, readOnly: true, mountPropagation: HostToContainer}
            - {name: dev, mountPath: /dev}
            {{- else if .Values.simulate }}
            - {name: driver-root, mountPath: /driver-root}
            {{- end }}
            {{- if .Values.imex.tls.secretName }}
            - {name: tls, mountPath: /etc/imexd/tls, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
        {{- with .Values.sidecars }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      volumes:
        - name: state
          emptyDir: {medium: Memory, sizeLimit: {{ .Values.stateVolume.sizeLimit }}}
        - name: imex-run
          emptyDir: {}
        {{- if eq $mode "hostRoot" }}
        - name: driver-root
          hostPath: {path: {{ quote .Values.nvidia.driverRoot }}, type: Directory}
        - name: dev
          hostPath: {path: {{ quote .Values.nvidia.devRoot }}, type: Directory}
        {{- else if .Values.simulate }}
        - name: driver-root
          emptyDir: {}
        {{- end }}
        {{- with .Values.imex.tls.secretName }}
        - name: tls
          secret: {secretName: {{ quote . }}, defaultMode: 256}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
