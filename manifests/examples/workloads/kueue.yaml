# A queue that admits a job only when one clique has room for all of it, on usable nodes.
# docs/workloads.md has the lines that a job needs to use it. Set the quota to your number of GPUs.
apiVersion: kueue.x-k8s.io/v1beta2
kind: Topology
metadata:
  name: cliques
spec:
  levels:
    - nodeLabel: nvidia.com/gpu.clique
    - nodeLabel: kubernetes.io/hostname
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata:
  name: nvlink
spec:
  topologyName: cliques
  nodeLabels:
    imexd/ready: "true"
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata:
  name: nvlink
spec:
  namespaceSelector: {}
  resourceGroups:
    - coveredResources: [nvidia.com/gpu]  # and any other that your pods request
      flavors:
        - name: nvlink
          resources:
            - {name: nvidia.com/gpu, nominalQuota: 72}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata:
  name: nvlink
spec:
  clusterQueue: nvlink
