# Groups of two pods, each group in one clique, which start once they have shared GPU memory.
# It needs the chart with --set channels={0},labelNode=true, and NVIDIA's device plugin with
# IMEX_CHANNEL_IDS=0. See docs/workloads.md. Replace REGISTRY, and the worker's image and command.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: serving
spec:
  replicas: 1
  startupPolicy: LeaderCreated  # with LeaderReady, the leader would wait for its workers in vain
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate:
      spec:
        runtimeClassName: nvidia
        automountServiceAccountToken: false
        nodeSelector:
          imexd/ready: "true"
        affinity:
          podAffinity:  # one clique
            requiredDuringSchedulingIgnoredDuringExecution:
              - topologyKey: nvidia.com/gpu.clique
                labelSelector:
                  matchLabels: {leaderworkerset.sigs.k8s.io/name: serving}
                matchLabelKeys: [leaderworkerset.sigs.k8s.io/group-index]
        securityContext:
          runAsNonRoot: true
          runAsUser: 1000
          seccompProfile: {type: RuntimeDefault}
        initContainers:
          - name: verify
            image: REGISTRY/imexd:0.3.0
            command: [imexd, verify, --timeout, 5m]
            terminationMessagePolicy: FallbackToLogsOnError
            env:
              - {name: RANK, value: $(LWS_WORKER_INDEX)}
              - {name: WORLD_SIZE, value: $(LWS_GROUP_SIZE)}
              - {name: MASTER_ADDR, value: $(LWS_LEADER_ADDRESS)}
              - name: NODE_NAME
                valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            resources:
              limits: {nvidia.com/gpu: 4}  # as the worker's, so it gets the same GPUs and channel
            securityContext:
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
        containers:
          - name: worker
            image: debian:stable-slim
            command: [sleep, infinity]
            resources:
              limits: {nvidia.com/gpu: 4}  # a whole tray, so the workers get a node each
            securityContext:
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
