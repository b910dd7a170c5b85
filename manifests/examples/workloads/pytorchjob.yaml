# A master and a worker in one clique, which start training once they have shared GPU memory.
# It needs the chart with --set channels={0},labelNode=true, and NVIDIA's device plugin with
# IMEX_CHANNEL_IDS=0. See docs/workloads.md. Replace TRAINING_IMAGE with one that has imexd[cuda].
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: training
spec:
  nprocPerNode: "4"
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: Never
      template: &pod
        spec:
          runtimeClassName: nvidia
          nodeSelector:
            imexd/ready: "true"
          affinity:
            podAffinity:  # one clique
              requiredDuringSchedulingIgnoredDuringExecution:
                - topologyKey: nvidia.com/gpu.clique
                  labelSelector:
                    matchLabels: {training.kubeflow.org/job-name: training}
          containers:
            - name: pytorch
              image: TRAINING_IMAGE
              command:
                - sh
                - -c
                - imexd verify --size "$PET_NNODES" --timeout 5m && exec torchrun train.py
              env:
                - name: NODE_NAME
                  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
              resources:
                limits: {nvidia.com/gpu: 4}
    Worker:
      replicas: 1
      restartPolicy: Never
      template: *pod
