# docs/install.md explains these. presets/ has files for GKE, k3s, the GPU operator's driver, the
# agent alone, and simulated cards.

image:
  # Built from the Containerfile. None is published.
  repository: localhost/gpuallot
  # Empty: the chart's version.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# How pods get their cards: by `dra` claims, the device `plugin`, or `auto` for claims wherever the
# cluster has DRA. See docs/architecture.md.
tickets: auto

# The configuration file, as in docs/reference/configuration.md. Paths of sockets and folders are the host's.
config: {}

agent:
  # The agent runs on nodes with any of these labels, unless nodeSelector or affinity is set.
  nodeLabels:
  - gpuallot.io/agent=true
  - nvidia.com/gpu.present=true
  - feature.node.kubernetes.io/pci-10de.present=true
  - feature.node.kubernetes.io/pci-0300_10de.present=true
  - feature.node.kubernetes.io/pci-0302_10de.present=true
  # GKE, AKS, Karpenter on Azure and on AWS, EKS Auto Mode, and the usual label of EKS node groups.
  - cloud.google.com/gke-accelerator
  - kubernetes.azure.com/accelerator=nvidia
  - karpenter.azure.com/sku-gpu-manufacturer=nvidia
  - karpenter.k8s.aws/instance-gpu-manufacturer=nvidia
  - eks.amazonaws.com/instance-gpu-manufacturer=nvidia
  - k8s.amazonaws.com/accelerator
  # OKE, DigitalOcean, Alibaba's ACK and kOps.
  - nvidia.com/gpu=true
  - doks.digitalocean.com/gpu-brand=nvidia
  - aliyun.accelerator/nvidia_name
  - kops.k8s.io/gpu=1
  # Those of HAMi and tkestack.
  - gpu=on
  - nvidia-device-enable=enable
  nodeSelector: {}
  affinity: {}
  tolerations:
  - operator: Exists
  priorityClassName: system-node-critical
  # How many nodes an upgrade works on at once.
  maxUnavailable: 10%
  # A ConfigMap of NVIDIA's device plugin in this namespace, to be read as `config.nvidia.config`.
  nvidiaConfigMap: ""
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  podAnnotations: {}
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

control:
  # False for the agent alone, and while all nodes are still with their old manager.
  enabled: true
  replicas: 2
  nodeSelector: {}
  affinity: {}
  tolerations: []
  priorityClassName: system-cluster-critical
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  podAnnotations: {}

# The stock kube-scheduler in control's pods.
scheduler:
  image:
    repository: registry.k8s.io/kube-scheduler
    # Empty: the cluster's version, without its vendor's suffix.
    tag: ""
  # Requests a second to the API server.
  qps: 200
  extraArgs: []
  resources:
    requests: {cpu: 100m, memory: 128Mi}

# The webhook's certificate.
certificate:
  # `control` issues and renews its own. Or `cert-manager`, or a `secret` of yours.
  source: control
  # For cert-manager. Empty: an authority of the chart's own.
  issuerRef: {}
  # For `secret`: one with tls.crt and tls.key, and its authority as PEM.
  secretName: ""
  caBundle: ""

# Run `gpuallot mps` on the agent's nodes, for `sharing.mps`.
mps:
  enabled: false
  # NVIDIA's `mpsRoot`.
  root: /run/nvidia/mps
  resources: {}

# Simulated cards on the agent's nodes, which must have no real driver.
simulated:
  enabled: false
  # The `spec` of a GPUNode. Empty: the two cards of `gpuallot demo`.
  node: {}
  resources: {}

# The pod in which `helm test` runs `gpuallot selftest`. It needs one whole card.
selftest:
  nodeSelector: {}
  tolerations:
  - {key: nvidia.com/gpu, operator: Exists}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {nvidia.com/gpu: 1}

monitoring:
  # Metrics name every tenant's pods, so only our own namespace and these may reach them.
  networkPolicy: true
  namespaces:
  - monitoring
  - prometheus
  - kube-system
  - gmp-system
  - gke-gmp-system
  - cattle-monitoring-system
  - openshift-monitoring
  - openshift-user-workload-monitoring
  # CIDRs, for a scraper outside the cluster or in a host's network.
  addresses: []
  # These two need the Prometheus operator.
  serviceMonitor: false
  rules: false
  # For that operator's selectors.
  labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  dashboardLabels: {grafana_dashboard: "1"}

# For clusters that admit pods of the system's priority classes only under a quota. GKE gets one
# whatever this says.
criticalPodsQuota: false

# Leave all CRDs at an uninstall, and with them cordons and Queues. The accounts always stay.
keepCRDs: false
