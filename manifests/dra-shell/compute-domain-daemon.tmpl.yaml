# A Go template for NVIDIA's DRA driver, in place of the one with the shell entrypoint.
# It needs ../base/rbac.yaml in the driver's namespace. See docs/deploy-shell-driver.md.
#
# v25.3.0-rc.1 and rc.2 pass six variables, and no image. This one is used with them:
# {{ $image := "imexd:0.3.0" }}{{ $app := "imexd" }}
#
# Naming a variable that the driver lacks is an error, and a template cannot ask which there are.
# But "%+v" adds each name and a colon to what "%v" prints: 105 characters for those six.
# {{ if ne (len (printf "%+v" .)) (len (printf "%v%105s" . "")) }}
# {{ $image = or .ImageName $image }}{{ $app = or .AppLabelValue $app }}{{ end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  generateName: {{ .GenerateName }}
  namespace: {{ .Namespace }}
  finalizers: ["{{ .Finalizer }}"]
  labels:
    {{ .ComputeDomainLabelKey }}: "{{ .ComputeDomainLabelValue }}"
    app.kubernetes.io/name: "{{ $app }}"
spec:
  updateStrategy:
    type: OnDelete
  selector:
    matchLabels:
      {{ .ComputeDomainLabelKey }}: "{{ .ComputeDomainLabelValue }}"
  template:
    metadata:
      labels:
        {{ .ComputeDomainLabelKey }}: "{{ .ComputeDomainLabelValue }}"
    spec:
      serviceAccountName: imexd
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      nodeSelector:
        {{ .ComputeDomainLabelKey }}: "{{ .ComputeDomainLabelValue }}"
      tolerations:
        - {operator: Exists, effect: NoSchedule}
        - {operator: Exists, effect: NoExecute}
        - {operator: Exists, effect: PreferNoSchedule}
      resourceClaims:
        - name: compute-domain-daemon
          resourceClaimTemplateName: {{ .ResourceClaimTemplateName }}
      containers:
        - name: compute-domain-daemon
          image: "{{ $image }}"
          command: [imexd, run]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
            - {name: IMEXD_PEERS, value: pods}
            - {name: IMEXD_DOMAIN_LABEL, value: "{{ .ComputeDomainLabelKey }}"}
            # Not in /etc/nvidia-imex: going back to the shell must find the driver's file there.
            - {name: IMEXD_NODES_FILE, value: /run/imexd/nodes_config.cfg}
          startupProbe:
            exec: {command: [imexd, probe, startup]}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 2147483647  # waiting for the fabric or peers must not restart the pod
          # While `ready` is dated later than now, the holder vouches for it: no need for Python.
          readinessProbe:
            exec: {command: [sh, -c, "[ /run/imexd/ready -nt /proc/self ] || exec imexd probe readiness"]}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 1
          livenessProbe:
            exec: {command: [sh, -c, "[ /run/imexd/ready -nt /proc/self ] || exec imexd probe liveness"]}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            claims:
              - name: compute-domain-daemon
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: state, mountPath: /run/imexd}
      volumes:
        - name: state
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
