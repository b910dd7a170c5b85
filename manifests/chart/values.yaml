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

# Only watch the IMEX that each host runs itself. The pods change nothing, and need no RBAC.
observe: false
# Run simulated NVIDIA binaries, so that imexd can be tried on a cluster without GPUs.
simulate: false

nvidia:
  # How the pod gets nvidia-smi, nvidia-imex and the devices: hostRoot, runtimeClass or draClaim.
  # auto is hostRoot, unless other values rule that out. See docs/deploy-helm.md.
  mode: auto
  resourceClaimTemplateName: ""  # for draClaim
  driverRoot: /                  # for hostRoot; run/nvidia/driver under it is searched too
  devRoot: /dev                  # for hostRoot
  hostManaged: false             # be the daemon of the DRA driver's host-managed mode
runtimeClassName: ""  # default: nvidia in runtimeClass mode, else none

# IMEX channels to create on each host, such as [0]. Jobs that share one are not isolated.
channels: []
# Keep the label imexd/ready=true on each Node while a job can run there.
labelNode: false
# The host folder that keeps incidents across pods. Default: /var/lib/imexd in hostRoot mode.
historyHostPath: ""

domain: ""  # default: the release's name
slots: 18
addressing: auto
# when-idle: a change of addresses waits until this node has no job. Unset is at-once.
restart: ""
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
priorityClassQuota: ""  # true or false: the ResourceQuota that GKE wants for it. Default: on GKE
nodeSelector: {}  # default: nvidia.com/gpu.present=true, unless `simulate` or `affinity` is set
affinity: {}
tolerations:
  - operator: Exists

updateStrategy:
  type: OnDelete     # a new pod restarts IMEX under running jobs, so you choose when
  maxUnavailable: 1  # with RollingUpdate
# If true, `helm upgrade` refuses what would stop IMEX or split a rack. "" keeps the last choice.
upgradeGuard: ""
allowDisruptionInRevision: 0  # the one revision of the release that the guard lets through
# Run `imexd upgrade` after each Helm upgrade or Argo CD sync, so that running pods get the image.
upgradeHook:
  enabled: false
  timeout: 300  # seconds for one wave
minReadySeconds: 0
terminationGracePeriodSeconds: 30
terminationMessagePath: /dev/termination-log

hostNetwork: true
hostPID: false
hostIPC: false
podSecurityContext: {}  # merged over the chart's
securityContext: {}     # merged over the chart's

# For IMEX's container. A limit that kills it kills jobs. See docs/performance.md.
resources:
  requests:
    cpu: 100m
    memory: 256Mi
# For the supervisor's. Default: requests of 100m and 128Mi. Where `resources` has a limit on CPU or
# memory, so has the supervisor (500m, 512Mi), which keeps the pod's QoS class.
supervisorResources: {}
stateVolume:
  sizeLimit: 16Mi

extraArgs: []  # for `imexd run`
# These reach both containers.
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
  runbookUrl: ""  # where your copy of docs/monitoring.md is; each alert links to its row
