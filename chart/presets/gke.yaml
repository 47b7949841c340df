# GKE Standard, on node pools labelled gke-no-default-nvidia-gpu-device-plugin=true.
criticalPodsQuota: true
agent:
  nodeLabels: [gke-no-default-nvidia-gpu-device-plugin=true]
config:
  agent:
    driverRoot: /home/kubernetes/bin/nvidia
  control:
    # A private cluster's firewall lets the API server reach only this port and 443.
    webhookPort: 10250
