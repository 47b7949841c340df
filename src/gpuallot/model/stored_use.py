"""The two kinds of object in which control stores the use of cards.

Their contents are packed, since the API server reads one string many times faster than the
thousands of fields that it stands for.
"""

from gpuallot.model.objects import Object, Value


class GPUAccountSpec(Value, frozen=True):
    """One part of the cluster's accounts. Only control writes it, and `gpuallot usage` reads it."""

    version: int = 0
    data: bytes = b""


class GPUAccount(Object, frozen=True):
    """The head of the cluster's accounts, or one of the parts that the head names."""

    spec: GPUAccountSpec = GPUAccountSpec()


class GPUUsageSpec(Value, frozen=True):
    """A namespace's own use of cards. Only control writes it, and gpuallot's commands read it."""

    version: int = 0
    written_at: str = ""
    periods: tuple[bytes, ...] = ()
    use: bytes = b""


class GPUUsage(Object, frozen=True):
    """A copy, for a namespace's tenants, of all that concerns them."""

    spec: GPUUsageSpec = GPUUsageSpec()
