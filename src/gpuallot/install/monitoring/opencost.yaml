# Makes OpenCost charge a share as its part of a card. Turn off OpenCost's own series of this name
# first, or it averages the two.
groups:
- name: gpuallot-opencost
  rules:
  - record: container_gpu_allocation
    # Containers that gpuallot doesn't serve count as they did.
    expr: |
      max by (node, namespace, pod, container) (gpuallot_container_granted_cards)
        or max by (node, namespace, pod, container)
          (kube_pod_container_resource_requests{resource="nvidia_com_gpu", node!=""})
