"""Turn KAI's and Volcano's Queues into ours."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import ceil
from typing import Any, Final, NamedTuple

import msgspec

from gpuallot.dialects.gangs import queue_name
from gpuallot.model import names
from gpuallot.model.node import Node
from gpuallot.model.objects import Object, Value
from gpuallot.model.pod import Pod
from gpuallot.model.quantity import Quantity, parse_quantity
from gpuallot.model.queue import QueueSpec
from gpuallot.model.text import quoted
from gpuallot.model.usage import CARD, cards_text, millionths

_KAI: Final = "scheduling.run.ai"
_VOLCANO: Final = "scheduling.volcano.sh"
PATHS: Final = (f"/apis/{_KAI}/v2/queues", f"/apis/{_VOLCANO}/v1beta1/queues")

_LEAST_WEIGHT: Final = 0.001
_MOST: Final = 1_000_000
_SECONDS: Final = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}
_DURATION: Final = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)(h|ms|m|s)"


class _KaiResource(Value, frozen=True):
    """-1 is no bound, and a figure that is left out is 0."""

    quota: float = 0
    limit: float = 0
    over_quota_weight: float = 0


class _Guarantee(Value, frozen=True):
    resource: dict[str, Quantity] = {}


class _Spec(Value, frozen=True):
    # KAI's.
    parent_queue: str = ""
    resources: dict[str, _KaiResource] = {}
    reclaim_min_runtime: str = ""
    preempt_min_runtime: str = ""
    # Volcano's.
    parent: str = ""
    weight: float = 1
    deserved: dict[str, Quantity] = {}
    capability: dict[str, Quantity] = {}
    guarantee: _Guarantee = _Guarantee()
    reclaimable: bool = True
    affinity: dict[str, Any] = {}
    # Both have this.
    priority: int | None = None


class PeerQueue(Object, frozen=True):
    """A Queue of KAI's or of Volcano's."""

    api_version: str = ""
    spec: _Spec = _Spec()


class Converted(NamedTuple):
    """Our Queues as manifests, and what an operator has to know before applying them."""

    manifests: list[dict[str, Any]]
    notes: list[str]


@dataclass
class _Draft:
    """Amounts are in millionths of a card."""

    name: str
    parent: str
    # None where it states no number, and is owed a part of what the others leave.
    quota: int | None
    limit: int | None
    weight: float
    min_run_seconds: int | None
    notes: list[str]


def is_peer_queue(document: Mapping[str, Any]) -> bool:
    group = str(document.get("apiVersion")).partition("/")[0]
    return document.get("kind") == "Queue" and group in (_KAI, _VOLCANO)


def convert(queues: Sequence[PeerQueue], pods: Iterable[Pod], nodes: Iterable[Node]) -> Converted:
    """Neither peer lists a queue's namespaces, so they are taken from the pods that name it."""
    drafts: dict[str, _Draft] = {}
    notes = []
    # With no `deserved` anywhere, Volcano divides the cluster by weight.
    by_weight = not any(queue.spec.deserved for queue in queues)
    for queue in sorted(queues, key=lambda each: (each.name, each.api_version)):
        is_kai = queue.api_version.startswith(_KAI)
        if queue.name in drafts:
            notes.append(f"there are two queues {quoted(queue.name)}; only the first is converted")
        elif is_kai or queue.name != "root":
            drafts[queue.name] = _of_kai(queue) if is_kai else _of_volcano(queue, by_weight)
    cards = sum(_cards_in(node.status.allocatable) or 0 for node in nodes)
    _divide(drafts, "", cards)
    namespaces = _namespaces(pods, drafts)
    manifests = []
    for draft in drafts.values():
        is_parent = any(other.parent == draft.name for other in drafts.values())
        if not (namespaces[draft.name] or is_parent):
            draft.notes.append("no pod names it, so add its namespaces yourself")
        if draft.parent and draft.parent not in drafts:
            draft.notes.append(f"its parent {quoted(draft.parent)} is not among the queues")
        try:
            manifests.append(_manifest(draft, sorted(namespaces[draft.name])))
        except msgspec.ValidationError as error:
            draft.notes.append(f"it can't be converted: {error}")
        notes += (f"queue {quoted(draft.name)}: {note}" for note in draft.notes)
    return Converted(manifests, [*notes, *_shared(namespaces)])


def _of_kai(queue: PeerQueue) -> _Draft:
    spec, notes = queue.spec, _priority(queue)
    gpu = spec.resources.get("gpu", _KaiResource())
    if any(max(each.quota, each.limit) > 0 for key, each in spec.resources.items() if key != "gpu"):
        notes.append("its CPU and memory are not carried over; use a ResourceQuota")
    if spec.preempt_min_runtime:
        notes.append("preemptMinRuntime is not carried over")
    if gpu.limit == 0:
        notes.append("its GPU limit is 0 or unset, which in KAI allows no cards")
    seconds = _seconds(spec.reclaim_min_runtime)
    if spec.reclaim_min_runtime and seconds is None:
        notes.append(f"reclaimMinRuntime {quoted(spec.reclaim_min_runtime)} can't be read")
    return _Draft(
        name=queue.name,
        parent=spec.parent_queue,
        quota=_amount(gpu.quota),
        limit=_amount(gpu.limit),
        weight=gpu.over_quota_weight,
        min_run_seconds=seconds,
        notes=notes,
    )


def _of_volcano(queue: PeerQueue, by_weight: bool) -> _Draft:
    spec, notes = queue.spec, _priority(queue)
    lists = spec.deserved, spec.guarantee.resource, spec.capability
    deserved, guaranteed, limit = map(_cards_in, lists)
    lost = {
        key for each in lists for key in each if key != names.NVIDIA_GPU or _cards_in(each) is None
    }
    if lost:
        notes.append(f"its amounts of {', '.join(map(quoted, sorted(lost)))} are not carried over")
    if guaranteed:
        notes.append("its guarantee is lent while idle, and reclaimed when it is needed")
    if not spec.reclaimable:
        notes.append("what it borrows can be reclaimed; minRunSeconds delays that")
    if spec.affinity:
        notes.append("its affinity is not carried over; give its pods a node selector")
    quota = max(deserved or 0, guaranteed or 0)
    return _Draft(
        name=queue.name,
        parent="" if spec.parent == "root" else spec.parent,
        quota=None if by_weight and not quota else quota,
        limit=limit,
        weight=spec.weight,
        min_run_seconds=None,
        notes=notes,
    )


def _priority(queue: PeerQueue) -> list[str]:
    if not queue.spec.priority:
        return []
    return ["its priority is not carried over, since only weight and past use order borrowers"]


def _amount(cards: float) -> int | None:
    return millionths(min(cards, _MOST)) if cards >= 0 else None


def _cards_in(resources: Mapping[str, Quantity]) -> int | None:
    with suppress(KeyError, ValueError):
        return _amount(float(parse_quantity(resources[names.NVIDIA_GPU])))
    return None


def _seconds(duration: str) -> int | None:
    """Of Go's form, as in 1h30m."""
    if not re.fullmatch(f"(?:{_DURATION})+", duration):
        return None
    return ceil(sum(float(n) * _SECONDS[unit] for n, unit in re.findall(_DURATION, duration)))


def _divide(drafts: Mapping[str, _Draft], parent: str, cards: int) -> None:
    """Give each queue with no number its weight's part of what its siblings leave of `cards`."""
    under = [draft for draft in drafts.values() if draft.name and draft.parent == parent]
    left = max(0, cards - sum(_stated(drafts, draft) for draft in under))
    unstated = [draft for draft in under if draft.quota is None]
    weights = sum(max(draft.weight, _LEAST_WEIGHT) for draft in unstated)
    for draft in unstated:
        # To hundredths of a card, downwards.
        part = int(left * max(draft.weight, _LEAST_WEIGHT) / weights) // (CARD // 100)
        quota = _stated(drafts, draft) + part * (CARD // 100)
        draft.quota = quota if draft.limit is None else min(quota, draft.limit)
        draft.notes.append(
            f"it has no finite quota of GPUs, so it is given {cards_text(draft.quota)}: "
            "its part, by weight, of what the others leave"
        )
    for draft in under:
        _divide(drafts, draft.name, draft.quota or 0)


def _stated(drafts: Mapping[str, _Draft], draft: _Draft) -> int:
    """Its quota, or else those of the queues below it."""
    if draft.quota is not None:
        return draft.quota
    return sum(_stated(drafts, each) for each in drafts.values() if each.parent == draft.name)


def _namespaces(pods: Iterable[Pod], drafts: Mapping[str, _Draft]) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {name: set() for name in drafts}
    for pod in pods:
        named = queue_name(pod) or ("default" if pod.spec.scheduler_name == "volcano" else "")
        if named in found:
            found[named].add(pod.namespace)
    return found


def _shared(namespaces: Mapping[str, set[str]]) -> Iterator[str]:
    queues = defaultdict(list)
    for name, listed in namespaces.items():
        for namespace in listed:
            queues[namespace].append(quoted(name))
    for namespace, each in sorted(queues.items()):
        if each[1:]:
            yield (
                f"namespace {quoted(namespace)} uses the queues {', '.join(each)}, "
                "so its pods wait unless they name one"
            )


def _manifest(draft: _Draft, namespaces: list[str]) -> dict[str, Any]:
    """Raises ValidationError for one that the API server would refuse."""
    quota = draft.quota or 0
    if draft.limit is not None and draft.limit < quota:
        draft.notes.append("its quota is lowered to its limit")
        quota = draft.limit
    if draft.weight < _LEAST_WEIGHT and draft.limit != quota:
        draft.notes.append(f"its weight of 0 becomes {_LEAST_WEIGHT}, so it borrows last")
    spec = {
        "namespaces": namespaces,
        "quota": {"cards": _number(quota)},
        "limit": None if draft.limit is None else {"cards": _number(draft.limit)},
        "weight": max(_number(millionths(min(draft.weight, _MOST))), _LEAST_WEIGHT),
        "parent": draft.parent or None,
        "minRunSeconds": draft.min_run_seconds,
    }
    # A queue's own name has to be one that a child could give.
    for parent in (draft.name, spec["parent"]):
        msgspec.convert(spec | {"parent": parent}, QueueSpec)
    stated = {key: value for key, value in spec.items() if value is not None}
    metadata = {"name": draft.name}
    return {"apiVersion": names.API_VERSION, "kind": "Queue", "metadata": metadata, "spec": stated}


def _number(amount: int) -> float:
    return amount / CARD if amount % CARD else amount // CARD
