apiVersion: v2
name: imexd
description: Supervises NVIDIA's IMEX daemon on every GPU node; racks sort themselves into cliques
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.26.0-0"
keywords: [nvidia, imex, nvlink, gb200]
