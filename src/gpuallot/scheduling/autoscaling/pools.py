"""The kinds of GPU node that an autoscaler might add: those seen lately, and those configured."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Final, Literal

import msgspec
from msgspec.structs import replace

from gpuallot.model.autoscaling import HOSTNAME, PoolConfig
from gpuallot.model.cards import Card, Decider, GPUNodeSpec
from gpuallot.model.node import Node, NodeSpec, Taint
from gpuallot.model.objects import Metadata, Value
from gpuallot.placement.hosts import UNLIMITED, Host, out_of_service
from gpuallot.scheduling.cache import Cache

# Labels that tell one pool from another. The first is the one that every autoscaler knows.
POOL_LABELS: Final = (
    "node.kubernetes.io/instance-type",
    "cloud.google.com/gke-accelerator",
    "karpenter.sh/nodepool",
    "cloud.google.com/gke-nodepool",
    "eks.amazonaws.com/nodegroup",
    "kubernetes.azure.com/agentpool",
)
_ZONE: Final = "topology.kubernetes.io/zone"
# Taints that say how a node is just now, and not what its pool is for.
_PASSING_TAINTS: Final = ("node.kubernetes.io/", "node.cloudprovider.kubernetes.io/")
_KEPT_DAYS: Final = 30
# Cluster Autoscaler, too, gives a node this long to come.
_STALLED_SECONDS: Final = 15 * 60
_FORGIVEN_SECONDS: Final = 60 * 60
# An object's annotations can come to 256 KiB.
_MAX_STORED_BYTES: Final = 200_000
_GIB: Final = 1024


class Pool(Value, frozen=True):
    """What a new node of one kind would be like."""

    labels: dict[str, str]
    taints: tuple[Taint, ...]
    spec: GPUNodeSpec
    # The CPU and RAM that its DaemonSets leave.
    room: Host
    # The day of the epoch on which it last had a node. 0 for one that is configured.
    day: int = 0

    @property
    def node(self) -> Node:
        """For a pod's selectors and tolerations to be tried on."""
        return Node(NodeSpec(taints=self.taints), metadata=Metadata(labels=self.labels))

    @property
    def marks(self) -> dict[str, str]:
        """The labels by which a stand-in can avoid it, best first."""
        usual: dict[str, str] = {key: self.labels[key] for key in POOL_LABELS if key in self.labels}
        return usual if self.day else usual | self.labels


class _Stored(Value, frozen=True):
    version: Literal[1]
    pools: tuple[Pool, ...]


def card_kind(spec: GPUNodeSpec) -> str:
    """The same for nodes whose cards hold the same shares, however many cards they have."""
    cards = spec.gpus() if spec.on_demand else spec.cards
    return ", ".join(sorted({f"{c.model} ({round(c.memory_mib / _GIB)} GiB)" for c in cards}))


def plain_spec(*, model: str, cards: int, memory_mib: int) -> GPUNodeSpec:
    """A node of which nothing is known but its cards' number and size."""
    return GPUNodeSpec(tuple(Card(f"GPU-{index}", model, memory_mib) for index in range(cards)))


class Pools:
    """Remembers each pool after its last node has gone."""

    def __init__(self, configured: Iterable[PoolConfig] = ()) -> None:
        self._configured = [_configured(each) for each in configured]
        self._seen: dict[Hashable, Pool] = {}
        # Each node's pool, which is good while its Node and cards are the same objects.
        self._keys: dict[str, tuple[Node, GPUNodeSpec, Hashable]] = {}

    def learn(self, cache: Cache, *, day: int) -> None:
        """Note the pools that have a working node now, and forget those long without one."""
        samples: dict[Hashable, tuple[Node, GPUNodeSpec]] = {}
        before, self._keys = self._keys, {}
        for name in sorted(cache.nodes()):
            node, info = cache.host(name), cache.node(name)
            if not (node and info and info.spec and info.alive):
                continue
            known = before.get(name)
            if not (known and known[0] is node and known[1] is info.spec):
                known = node, info.spec, _key_of_working(node, info.spec)
            self._keys[name] = known
            if known[2]:
                samples.setdefault(known[2], (node, info.spec))
        for key, (node, spec) in samples.items():
            self._seen[key] = Pool(
                labels={k: v for k, v in node.metadata.labels.items() if k != HOSTNAME},
                taints=_lasting(node.spec.taints),
                spec=_as_new(spec),
                room=cache.hosting.room_when_idle(node.name),
                day=day,
            )
        self._seen = {k: pool for k, pool in self._seen.items() if day - pool.day <= _KEPT_DAYS}

    def best_first(self, stalled_at: Mapping[str, float]) -> list[Pool]:
        """Those that may grow, and of those the one with the smallest cards, which cost least.

        `stalled_at` has the time at which we last gave up waiting for each `card_kind`.
        """
        seen = list(self._seen.values())
        # A real node says more than the configuration can, and its cards are of their true size.
        unseen = (
            pool
            for pool in self._configured
            if not any(pool.labels.items() <= each.labels.items() for each in seen)
        )

        def order(pool: Pool) -> tuple[bool, float, int, int]:
            size = max(gpu.memory_mib for gpu in pool.spec.gpus())
            may_grow = bool(pool.marks) or any(
                each.labels.items() <= pool.labels.items() for each in self._configured
            )
            return not may_grow, stalled_at.get(card_kind(pool.spec), 0), size, len(pool.spec.cards)

        return sorted([*seen, *unseen], key=order)

    def to_text(self) -> str:
        """As many of the pools that were seen as an annotation holds, the latest first."""
        kept, size = [], 0
        for pool in sorted(self._seen.values(), key=lambda pool: -pool.day):
            size += len(msgspec.json.encode(pool)) + 1
            if size <= _MAX_STORED_BYTES:
                kept.append(pool)
        return msgspec.json.encode(_Stored(1, tuple(kept))).decode()

    def restore(self, text: str) -> None:
        """Add what `to_text` gave. Raises msgspec.DecodeError."""
        for pool in msgspec.json.decode(text, type=_Stored).pools:
            if pool.spec.cards:
                self._seen.setdefault(_key(pool.labels, pool.taints, pool.spec), pool)


class Stalls:
    """Notices the cards of which none have come for long, as from a pool at its maximum."""

    def __init__(self) -> None:
        # Both by `card_kind`: when we gave up, and how many stand-ins wait and since when.
        self.stalled_at: dict[str, float] = {}
        self._awaited: dict[str, tuple[int, float]] = {}

    def note(self, waiting: Mapping[str, int], *, now: float) -> None:
        """`waiting` has the number of stand-ins for each kind."""
        stalls = self.stalled_at.items()
        self.stalled_at = {kind: at for kind, at in stalls if now - at < _FORGIVEN_SECONDS}
        before, self._awaited = self._awaited, {}
        for kind, count in waiting.items():
            earlier, since = before.get(kind, (count, now))
            if count < earlier:
                since = now
            elif now - since > _STALLED_SECONDS:
                self.stalled_at[kind] = since = now
            self._awaited[kind] = count, since


def _configured(config: PoolConfig) -> Pool:
    room = Host(
        cpu_milli=config.cpu * 1000 or UNLIMITED.cpu_milli,
        ram_mib=config.ram_gib * _GIB or UNLIMITED.ram_mib,
    )
    return Pool(
        labels={"kubernetes.io/os": "linux"} | config.labels,
        taints=tuple(Taint(each.key, each.effect, each.value) for each in config.taints),
        spec=plain_spec(model=config.model, cards=config.cards, memory_mib=config.memory_mib),
        room=room,
    )


def _key_of_working(node: Node, spec: GPUNodeSpec) -> Hashable:
    """None for a node that is no sample of what a new one would be."""
    if not spec.cards or spec.closed or spec.decider is Decider.KUBELET or out_of_service(node):
        return None
    return _key(node.metadata.labels, _lasting(node.spec.taints), spec)


def _key(labels: Mapping[str, str], taints: tuple[Taint, ...], spec: GPUNodeSpec) -> Hashable:
    named = tuple(labels.get(key) for key in (*POOL_LABELS, _ZONE))
    return named, taints, card_kind(spec), len(spec.gpus())


def _lasting(taints: Iterable[Taint]) -> tuple[Taint, ...]:
    hard = (taint for taint in taints if taint.effect != "PreferNoSchedule")
    return tuple(taint for taint in hard if not taint.key.startswith(_PASSING_TAINTS))


def _as_new(spec: GPUNodeSpec) -> GPUNodeSpec:
    """The node without what has happened to it."""
    in_mig_mode = spec.in_mig_mode()
    cards = tuple(
        replace(card, healthy=card.uuid not in in_mig_mode, fault=None, cordon=None, foreign_mib=0)
        for card in spec.cards
    )
    return replace(spec, cards=cards, cordons={}, leftovers=())
