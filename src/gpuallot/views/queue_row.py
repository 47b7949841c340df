"""A queue's figures, as `top` and `explain` give them. This is also the form of their JSON."""

from msgspec import Struct


class ModelRow(Struct, frozen=True):
    """What a queue's quota or limit says of one model, in cards."""

    model: str
    quota: float | None
    limit: float | None
    # None is not known.
    granted: float | None


class QueueRow(Struct, frozen=True):
    """One queue, in cards. Each figure includes the queues below it."""

    name: str
    parent: str | None
    # How many queues are above it.
    depth: int
    namespaces: list[str]
    weight: float
    quota: float
    # None is no limit.
    limit: float | None
    granted: float
    borrowed: float
    # Pods.
    waiting: int
    models: list[ModelRow] = []
    note: str | None = None
