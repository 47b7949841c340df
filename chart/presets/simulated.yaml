# Simulated cards on every node, for trying gpuallot on kind.
simulated:
  enabled: true
agent:
  nodeLabels: [kubernetes.io/os=linux]
