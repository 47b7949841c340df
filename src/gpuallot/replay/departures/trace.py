"""Pods with their times, in the columns of Alibaba's 2023 trace."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Final, NamedTuple

from gpuallot.files.tables import TableRow, read_table
from gpuallot.files.text import InputError, name_of
from gpuallot.model.demand import Constraints
from gpuallot.model.text import counted
from gpuallot.placement.hosts import Host
from gpuallot.replay.scenario import MAX_ARRIVALS, Machine
from gpuallot.replay.traces import POD_COLUMNS, gpus_in, host_in

_COLUMNS: Final = (*POD_COLUMNS, "creation_time", "deletion_time")
_MAX_SECONDS: Final = 2**32


class Asks(NamedTuple):
    """What a pod asks for."""

    cards: int
    # Thousandths of each.
    milli: int
    models: tuple[str, ...]
    host: Host


class TimedPod(NamedTuple):
    """One pod of the trace. It runs for `seconds`, however long it has waited."""

    name: str
    asks: Asks
    created: int
    seconds: int


class Trace(NamedTuple):
    """The input of a replay. Its pods stand in the order of their creation."""

    machines: Sequence[Machine]
    pods: list[TimedPod]
    # What was left out, so that the user can be told.
    remarks: list[str]

    @property
    def cards(self) -> int:
        return sum(len(machine.spec.cards) for machine in self.machines)

    @property
    def cards_of_a_node(self) -> int:
        """Of the largest."""
        return max(len(machine.spec.cards) for machine in self.machines)


def read_pods(path: Path, machines: Sequence[Machine]) -> Trace:
    """Read the table of pods, for a cluster of these machines. Raises InputError."""
    kinds = {(m.spec.cards[0].model, len(m.spec.cards), m.host) for m in machines if m.spec.cards}
    pods, left_out = [], Counter[str]()
    for row in read_table(path, _COLUMNS, MAX_ARRIVALS):
        pod = _pod(row)
        if not pod.asks.cards:
            left_out["with no GPU, as if on other nodes"] += 1
        elif not any(_fits(pod.asks, *kind) for kind in kinds):
            left_out["that no node would hold"] += 1
        else:
            pods.append(pod)
    if not pods:
        raise InputError(f"{name_of(path)}: no pod asks for GPUs that some node has")
    remarks = [f"left out {counted(count, 'pod')} {why}" for why, count in left_out.items()]
    return Trace(machines, sorted(pods, key=lambda pod: pod.created), remarks)


def _pod(row: TableRow) -> TimedPod:
    created = row.number("creation_time", _MAX_SECONDS)
    deleted = row.number("deletion_time", _MAX_SECONDS)
    # A pod that the trace never saw placed is taken to have run for as long as it existed.
    was_placed = row.cells.get("scheduled_time")
    started = row.number("scheduled_time", _MAX_SECONDS) if was_placed else created
    if deleted < started:
        raise row.error(f"deletion_time is {deleted}, before the pod's start at {started}")
    return TimedPod(
        row.cells["name"], Asks(*gpus_in(row), host_in(row)), created, deleted - started
    )


def _fits(asks: Asks, model: str, cards: int, host: Host) -> bool:
    left = host - asks.host
    has_room = asks.cards <= cards and min(left.cpu_milli, left.ram_mib) >= 0
    return has_room and Constraints(asks.models).allows_model(model)
