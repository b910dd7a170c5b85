image:
  repository: imexd
  tag: ""      # default: the chart's appVersion
  digest: ""   # sha256:...; wins over the tag
  pullPolicy: IfNotPresent
imagePullSecrets: []

nameOverride: ""
fullnameOverride: ""
namespaceOverride: ""
labels: {}       # on every object
annotations: {}  # on the DaemonSet
podLabels: {}
podAnnotations: {}

# Run simulated NVIDIA binaries, so that imexd can be tried on a cluster without GPUs.
simulate: false

nvidia:
  # How the container gets nvidia-smi, nvidia-imex and the devices.
  mode: runtimeClass  # or draClaim, hostRoot
  resourceClaimTemplateName: ""  # for draClaim
  driverRoot: /                  # for hostRoot; /run/nvidia/driver with the GPU Operator's driver
  devRoot: /dev                  # for hostRoot
runtimeClassName: ""  # default: nvidia in runtimeClass mode, else none

domain: ""  # default: the release's name
slots: 18
addressing: auto
readyWhen: local
expectFabric: false
logLevel: info

imex:
  serverPort: 50000
  commandPort: 50005
  config: {}  # IMEX config keys to override, such as LOG_LEVEL: 3
  tls:
    secretName: ""  # a Secret with tls.key, tls.crt and ca.crt; turns mutual TLS on

http:
  enabled: false  # HTTP probes and the PodMonitor turn it on too
  port: 9410

probes:
  type: exec  # or http
  startup:
    periodSeconds: 1
    timeoutSeconds: 5
    failureThreshold: 2147483647  # waiting for the fabric or for peers must never restart the pod
  readiness:
    periodSeconds: 2
    timeoutSeconds: 5
    failureThreshold: 1
  liveness:
    periodSeconds: 10
    timeoutSeconds: 10
    failureThreshold: 6

serviceAccount:
  create: true
  name: ""
  annotations: {}
rbac:
  create: true
admissionPolicy:
  enabled: true  # needs Kubernetes 1.30

priorityClassName: system-node-critical
nodeSelector: {}  # default: nvidia.com/gpu.present=true, unless `simulate` or `affinity` is set
affinity: {}
tolerations:
  - operator: Exists

updateStrategy:
  type: OnDelete     # a new pod restarts IMEX under running jobs, so you choose when
  maxUnavailable: 1  # with RollingUpdate
minReadySeconds: 0
terminationGracePeriodSeconds: 30
terminationMessagePath: /dev/termination-log

hostNetwork: true
hostPID: false
hostIPC: false
podSecurityContext: {}  # merged over the chart's
securityContext: {}     # merged over the chart's

# The real IMEX shares the container, and a limit that kills it kills jobs. See docs/performance.md.
resources:
  requests:
    cpu: 100m
    memory: 256Mi
stateVolume:
  sizeLimit: 16Mi

extraArgs: []
extraEnv: []
extraEnvFrom: []
extraVolumes: []
extraVolumeMounts: []
initContainers: []
sidecars: []

podMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
