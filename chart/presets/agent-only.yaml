# In place of NVIDIA's device plugin, with no webhook or scheduler of ours.
control:
  enabled: false
config:
  nvidia:
    decider: kubelet
