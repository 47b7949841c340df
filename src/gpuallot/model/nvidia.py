"""What gpuallot takes over from NVIDIA's device plugin."""

from gpuallot.model.objects import Value


class NvidiaConfig(Value, frozen=True, forbid_unknown_fields=True):
    pass
