# The driver container of NVIDIA's GPU operator. Turn that operator's devicePlugin and gfd off.
config:
  agent:
    driverRoot: /run/nvidia/driver
