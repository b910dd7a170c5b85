# Two workers that get their channel from NVIDIA's DRA driver, whether imexd runs in the driver's
# pods or as the daemon of its host-managed mode. Replace the worker's image and command.
apiVersion: resource.nvidia.com/v1beta1
kind: ComputeDomain
metadata:
  name: training
spec:
  numNodes: 2
  channel:
    resourceClaimTemplate:
      name: training-channel
---
apiVersion: batch/v1
kind: Job
metadata:
  name: training
spec:
  completions: 2
  parallelism: 2
  completionMode: Indexed
  template:
    metadata:
      labels: {app: training}
    spec:
      restartPolicy: Never
      affinity:
        podAffinity:  # one clique
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: nvidia.com/gpu.clique
              labelSelector:
                matchLabels: {app: training}
      resourceClaims:
        - {name: channel, resourceClaimTemplateName: training-channel}
      containers:
        - name: worker
          image: debian:stable-slim
          command: [ls, -l, /dev/nvidia-caps-imex-channels]
          resources:
            limits: {nvidia.com/gpu: 4}
            claims: [{name: channel}]
