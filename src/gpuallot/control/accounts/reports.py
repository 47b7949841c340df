"""The agents' GPUReports, kept packed: a large cluster's tallies would double control's memory."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from sys import intern
from typing import Final

import msgspec

from gpuallot.accounting.tenants import split_report
from gpuallot.daemon import Changes
from gpuallot.kube import paths
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.informer import Informer
from gpuallot.model.objects import Metadata
from gpuallot.model.report import GPUReport, GPUReportSpec
from gpuallot.model.tally import PodTally

# A page is read in one go, while the webhook and the extender wait.
_PAGE: Final = 50
_PARTS: Final = msgspec.msgpack.Decoder(GPUReportSpec)
_NO_PART: Final = b"", 0


class _Packed(GPUReport, frozen=True):
    """A report that is split by namespace, in place of its `spec`."""

    # Each with a hash of what its tenants should hear of at once.
    parts: dict[str, tuple[bytes, int]] = {}
    # By UID, for the pods whose idle time is known: that time, and when it was counted.
    idle: dict[str, tuple[float, float]] = {}


class Reports:
    """Follows the GPUReports while this control leads."""

    def __init__(self, client: Client) -> None:
        self._client = client
        # Notified when a pod turns idle or wakes, and when the reports have first been read.
        self.changes = Changes()
        self.is_synced = False
        self._by_node: dict[str, _Packed] = {}
        self._nodes_of: defaultdict[str, set[str]] = defaultdict(set)
        # By UID, the last state of deleted reports, until that has been counted.
        self._deleted: dict[str, _Packed] = {}

    def idle_seconds(self, node: str, uid: str, now: float) -> float | None:
        """For how long the pod has been idle: 0 while it works, and None where that is unknown."""
        report = self._by_node.get(node)
        if report is None or uid not in report.idle:
            return None
        seconds, counted_at = report.idle[uid]
        return PodTally(uid, "", "", 0, counted_at, idle_seconds=seconds).idle_at(now)

    def of_namespace(self, namespace: str) -> Iterator[tuple[str, GPUReportSpec]]:
        """Each node's name, with the namespace's part of its report."""
        nodes = sorted(self._nodes_of.get(namespace, ()))
        parts = [self._by_node[node].parts[namespace][0] for node in nodes]
        return zip(nodes, map(_PARTS.decode, parts), strict=True)

    def standing(self) -> Iterator[list[PodTally]]:
        """The tallies of one node after another."""
        return map(_tallies, list(self._by_node.values()))

    def deleted(self) -> dict[str, list[PodTally]]:
        """The last tallies of deleted reports, by a key for `forget`."""
        return {uid: _tallies(report) for uid, report in self._deleted.items()}

    def forget(self, keys: Collection[str]) -> None:
        """Drop deleted reports that have been counted."""
        for key in keys:
            self._deleted.pop(key, None)

    async def run(self, on_news: Callable[[str, bool], None]) -> None:
        """`on_news` gets each namespace whose part changes, and whether that is urgent."""

        def on_report(old: _Packed | None, new: _Packed | None) -> None:
            self._on_report(old, new, on_news)

        informer = Informer(self._client, paths.GPU_REPORTS, _Packed, on_report, slim=_packed)
        try:
            # If this fails, the informer lists by itself, and says why it can't.
            with suppress(KubeError, msgspec.DecodeError):
                await informer.read(_PAGE)
            async with asyncio.TaskGroup() as group:
                group.create_task(informer.run())
                await informer.synced.wait()
                self.is_synced = True
                self.changes.notify()
        finally:
            self.is_synced = False
            self._by_node.clear()
            self._nodes_of.clear()
            self._deleted.clear()

    def _on_report(
        self, old: _Packed | None, new: _Packed | None, on_news: Callable[[str, bool], None]
    ) -> None:
        before, after = old or _Packed(), new or _Packed()
        node = after.name or before.name
        if new:
            self._by_node[node] = new
        else:
            self._by_node.pop(node, None)
            self._deleted[before.metadata.uid] = before
        for namespace in before.parts.keys() | after.parts.keys():
            if namespace in after.parts:
                self._nodes_of[namespace].add(node)
            else:
                self._nodes_of[namespace].discard(node)
                if not self._nodes_of[namespace]:
                    del self._nodes_of[namespace]
            was, now = before.parts.get(namespace, _NO_PART), after.parts.get(namespace, _NO_PART)
            on_news(namespace, was[1] != now[1])
        if _idle_pods(before) != _idle_pods(after):
            self.changes.notify()


def _packed(report: _Packed) -> _Packed:
    parts = {
        intern(namespace): (msgspec.msgpack.encode(part), hash(tuple(map(_news_of, part.pods))))
        for namespace, part in split_report(report.spec).items()
    }
    idle = {
        tally.uid: (tally.idle_seconds, tally.counted_at)
        for tally in report.spec.pods
        if tally.idle_seconds is not None and not tally.ended
    }
    return _Packed(parts=parts, idle=idle, metadata=Metadata(report.name, uid=report.metadata.uid))


def _news_of(tally: PodTally) -> tuple[object, ...]:
    firsts = ((bool(each.refusals), bool(each.peak_mib)) for each in tally.containers.values())
    return tally.uid, tally.ended, bool(tally.idle_seconds), *firsts


def _tallies(report: _Packed) -> list[PodTally]:
    return [tally for part, _ in report.parts.values() for tally in _PARTS.decode(part).pods]


def _idle_pods(report: _Packed) -> set[str]:
    return {uid for uid, (seconds, _) in report.idle.items() if seconds}
