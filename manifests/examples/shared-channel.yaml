# Two workers on two nodes that you name, beside the chart with
#   --set channels={0},labelNode=true,http.enabled=true
# and NVIDIA's device plugin with IMEX_CHANNEL_IDS=0, which gives the channel to each container
# that has GPUs. docs/running-jobs.md has both commands.
# Replace REGISTRY, the two node names, and the worker's image and command.
apiVersion: batch/v1
kind: Job
metadata:
  name: shared-channel
spec:
  completions: 2
  parallelism: 2
  completionMode: Indexed
  template:
    spec:
      restartPolicy: Never
      runtimeClassName: nvidia
      automountServiceAccountToken: false
      nodeSelector:
        imexd/ready: "true"
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: kubernetes.io/hostname, operator: In, values: [node-1, node-2]}
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: wait-for-links
          image: REGISTRY/imexd:0.3.0
          command: [imexd, wait, --url, "http://$(HOST_IP):9410", --nodes, "node-1,node-2"]
          env:
            - name: HOST_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      containers:
        - name: worker
          image: debian:stable-slim
          command: [sh, -ec, "cd /dev/nvidia-caps-imex-channels; exec 3<channel0; ls -l"]
          env:  # only for a runtime that is not in `cdi` mode; the GPU Operator's ignores it
            - {name: NVIDIA_IMEX_CHANNELS, value: "0"}
          resources:
            limits: {nvidia.com/gpu: 4}  # a whole tray, so the workers get a node each
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
