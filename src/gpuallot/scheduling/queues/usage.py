"""What each queue holds, kept as pods and claims come and go. With no Queue it keeps no count."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from gpuallot.dialects.gangs import member_of, queue_name
from gpuallot.model import names
from gpuallot.model.cards import GPUNodeSpec
from gpuallot.model.gang import GangKey
from gpuallot.model.pod import Pod
from gpuallot.model.usage import NO_USAGE, Usage, usage_of
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.queues.tree import Balance, Membership, QueueTree

# Kueue puts one of these on each pod that it admits.
KUEUE_LABELS: Final = ("kueue.x-k8s.io/podset", "kueue.x-k8s.io/managed")


class _Ask(NamedTuple):
    """All of a pod that decides its queue."""

    namespace: str
    named: str = ""
    # Whether by our own label.
    strict: bool = False
    # The object that may name a queue, for a pod that names none.
    group: GangKey | None = None
    kueues: bool = False


@dataclass(slots=True)
class _Alike:
    """Holders that ask alike. When Queues change they move together, so no pod is walked."""

    ask: _Ask
    # What its group named first, so that editing the group moves no cards to another queue.
    group_named: str
    queue: str | None = None
    total: Usage = NO_USAGE
    # By UID.
    holders: dict[str, tuple[PodInfo, Usage]] = field(default_factory=dict)


class QueueUsage:
    """Tells which queue a pod is in, and sums what the pods and claims of each hold."""

    def __init__(self) -> None:
        self.balance = Balance(QueueTree())
        # Without Kueue, its labels on a pod would be nothing but a way round reclaim.
        self.has_kueue = True
        self._alike: dict[_Ask, _Alike] = {}
        self._by_queue: dict[str | None, dict[_Ask, _Alike]] = {}
        self._by_uid: dict[str, _Alike] = {}
        self._group_queues: dict[GangKey, str] = {}
        # By UID, the pods that have claims of their own. A claim is in the queue of its owner.
        self._owners: dict[str, _Ask] = {}
        # The cache's version at which the Queues last changed, and each limited one gained room.
        self._changed_at = 0
        self._eased: dict[str, int] = {}

    def set_tree(self, tree: QueueTree, version: int) -> None:
        self.balance, self._changed_at = Balance(tree), version
        self._eased.clear()
        self._by_queue.clear()
        if not tree:
            self._alike.clear()
            self._by_uid.clear()
        for alike in self._alike.values():
            self._enter(alike)

    def set_group_queue(self, group: GangKey, named: str) -> None:
        self._group_queues[group] = named
        if not named:
            del self._group_queues[group]
        for kueues in (False, True):
            alike = self._alike.get(_Ask(group.namespace, group=group, kueues=kueues))
            if alike and not alike.group_named:
                self._leave(alike)
                alike.group_named = named
                self._enter(alike)

    def note_owner(self, pod: Pod) -> bool:
        """Note a pod that has claims of its own. Returns whether it is new."""
        is_new = pod.uid not in self._owners
        if is_new:
            self._owners[pod.uid] = _ask_of(pod)
        return is_new

    def forget_owner(self, uid: str) -> None:
        self._owners.pop(uid, None)

    def membership(self, pod: Pod) -> Membership | None:
        """None where there is no Queue, and for a pod of Kueue's."""
        if not self.balance.tree:
            return None
        alike = self._by_uid.get(pod.uid)
        ask = alike.ask if alike else self._ask(pod)
        alike = alike or self._alike.get(ask)
        return self._resolve(ask, alike.group_named if alike else self._named_by(ask.group))

    def usage_of(self, info: PodInfo, node: GPUNodeSpec | None) -> Usage:
        if alike := self._by_uid.get(info.pod.uid):
            counted, usage = alike.holders[info.pod.uid]
            if counted is info:
                return usage
        return usage_of(info.holding, node) if info.holding else NO_USAGE

    def balance_without(self, uids: Iterable[str]) -> Balance:
        balance = self.balance.copy()
        for uid in uids:
            alike = self._by_uid.get(uid)
            if alike and alike.queue:
                balance.remove(alike.queue, alike.holders[uid][1])
        return balance

    def holders_in(self, queue: str) -> Iterator[PodInfo]:
        for alike in self._by_queue.get(queue, {}).values():
            yield from (info for info, _ in alike.holders.values())

    def charge(self, info: PodInfo, node: GPUNodeSpec | None) -> None:
        """Count the holder. Of one that is counted already, only keep the newer copy."""
        if not (self.balance.tree and info.holding):
            return
        uid = info.pod.uid
        if alike := self._by_uid.get(uid):
            alike.holders[uid] = info, alike.holders[uid][1]
            return
        ask, usage = self._ask(info.pod), usage_of(info.holding, node)
        alike = self._alike.get(ask)
        if alike is None:
            alike = self._alike[ask] = _Alike(ask, self._named_by(ask.group))
            self._enter(alike)
        self._by_uid[uid] = alike
        alike.holders[uid] = info, usage
        alike.total += usage
        if alike.queue:
            self.balance.add(alike.queue, usage)

    def resize(self, uid: str, node: GPUNodeSpec, version: int) -> None:
        """Count the holder again, on its node as that now is."""
        if alike := self._by_uid.get(uid):
            info, before = alike.holders[uid]
            after = usage_of(info.holding, node) if info.holding else NO_USAGE
            if after != before:
                alike.holders[uid] = info, after
                self._reduce(alike, before - after, version)

    def refund(self, uid: str, version: int) -> None:
        """`version` is the cache's first in which the holder is gone."""
        alike = self._by_uid.pop(uid, None)
        if alike is None:
            return
        self._reduce(alike, alike.holders.pop(uid)[1], version)
        if not alike.holders:
            self._leave(alike)
            del self._alike[alike.ask]

    def eased_since(self, namespace: str, version: int) -> bool:
        """Whether a limit that refused a pod of the namespace then might now let it by."""
        if self._changed_at > version:
            return True
        limits = self.balance.tree.limits_on(namespace)
        return any(self._eased.get(name, 0) > version for name in limits)

    def _reduce(self, alike: _Alike, usage: Usage, version: int) -> None:
        alike.total -= usage
        if alike.queue:
            self.balance.remove(alike.queue, usage)
            for team in self.balance.tree.limited(alike.queue):
                self._eased[team.name] = version

    def _ask(self, pod: Pod) -> _Ask:
        if self._owners:
            for owner in pod.metadata.owner_references:
                # Only a claim has no containers.
                if owner.uid in self._owners and not pod.spec.containers:
                    return self._owners[owner.uid]
        return _ask_of(pod)

    def _named_by(self, group: GangKey | None) -> str:
        return self._group_queues.get(group, "") if group else ""

    def _resolve(self, ask: _Ask, group_named: str) -> Membership | None:
        # Anyone can write Kueue's labels, so they take no pod out of a Queue that lists it.
        if ask.kueues and self.has_kueue and not self.balance.tree.listing(ask.namespace):
            return None
        named = ask.named or group_named
        return self.balance.tree.membership(ask.namespace, named, strict=ask.strict)

    def _enter(self, alike: _Alike) -> None:
        found = self._resolve(alike.ask, alike.group_named)
        alike.queue = found.queue if found else None
        self._by_queue.setdefault(alike.queue, {})[alike.ask] = alike
        if alike.queue and alike.total:
            self.balance.add(alike.queue, alike.total)

    def _leave(self, alike: _Alike) -> None:
        del self._by_queue[alike.queue][alike.ask]
        if alike.queue and alike.total:
            self.balance.remove(alike.queue, alike.total)


def _ask_of(pod: Pod) -> _Ask:
    labels, named = pod.metadata.labels, queue_name(pod)
    member = None if named else member_of(pod)
    return _Ask(
        namespace=pod.namespace,
        named=named,
        strict=bool(labels.get(names.QUEUE)),
        group=member.group if member else None,
        kueues=not labels.keys().isdisjoint(KUEUE_LABELS),
    )
