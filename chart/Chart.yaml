# Written by `make generate`.
apiVersion: v2
name: gpuallot
description: One GPU manager for Kubernetes
version: 0.1.0
appVersion: 0.1.0
kubeVersion: '>=1.31.0-0'
