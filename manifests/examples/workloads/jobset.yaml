# Two workers in one clique, which start only once they have shared GPU memory.
# It needs the chart with --set channels={0},labelNode=true, and NVIDIA's device plugin with
# IMEX_CHANNEL_IDS=0. See docs/workloads.md. Replace REGISTRY, and the worker's image and command.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: training
spec:
  failurePolicy: {maxRestarts: 3}
  replicatedJobs:
    - name: workers
      template:
        spec:
          completions: 2  # the number of nodes: here, in parallelism and in WORLD_SIZE
          parallelism: 2
          completionMode: Indexed
          backoffLimit: 0  # the JobSet restarts all workers together
          template:
            spec:
              restartPolicy: Never
              runtimeClassName: nvidia
              automountServiceAccountToken: false
              nodeSelector:
                imexd/ready: "true"
              affinity:
                podAffinity:  # one clique
                  requiredDuringSchedulingIgnoredDuringExecution:
                    - topologyKey: nvidia.com/gpu.clique
                      labelSelector:
                        matchLabels: {jobset.sigs.k8s.io/jobset-name: training}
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
                    - {name: WORLD_SIZE, value: "2"}
                    - {name: MASTER_ADDR, value: training-workers-0-0.training}
                    - name: RANK
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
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
                  command: [ls, -l, /dev/nvidia-caps-imex-channels]
                  resources:
                    limits: {nvidia.com/gpu: 4}  # a whole tray, so the workers get a node each
                  securityContext:
                    allowPrivilegeEscalation: false
                    capabilities: {drop: [ALL]}
