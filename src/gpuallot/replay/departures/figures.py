"""What a run comes to: waits by the size of the pod, and what its moves cost."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from msgspec import Struct

from gpuallot.model.text import counted
from gpuallot.replay.departures.simulation import Life
from gpuallot.replay.departures.trace import Trace
from gpuallot.replay.scenario import CARD


class Figures(Struct, frozen=True):
    """Of one run. A wait is None where the trace has no such pod."""

    name: str
    whole_node_pods: int
    whole_node_wait_minutes: float | None
    other_wait_minutes: float | None
    moves: int
    moved_percent: float
    # Of the card time that the pods ask for.
    lost_percent: float


def figures_of(name: str, trace: Trace, lives: Sequence[Life]) -> Figures:
    """A whole-node pod asks for as many whole cards as the largest node has."""
    whole: list[float] = []
    others: list[float] = []
    a_node = trace.cards_of_a_node * CARD
    for pod, life in zip(trace.pods, lives, strict=True):
        (whole if pod.asks.cards * pod.asks.milli == a_node else others).append(life.waited / 60)
    work = sum(pod.seconds * pod.asks.cards * pod.asks.milli / CARD for pod in trace.pods)
    return Figures(
        name=name,
        whole_node_pods=len(whole),
        whole_node_wait_minutes=fmean(whole) if whole else None,
        other_wait_minutes=fmean(others) if others else None,
        moves=sum(life.moves for life in lives),
        moved_percent=100 * sum(life.moves > 0 for life in lives) / len(lives),
        lost_percent=100 * sum(life.lost for life in lives) / (work or 1),
    )


def as_lines(trace: Trace, runs: Sequence[Figures]) -> Iterator[str]:
    """A table of the runs."""

    def minutes(wait: float | None) -> str:
        return "-" if wait is None else f"{wait:.1f}"

    yield (
        f"{counted(len(trace.machines), 'node')}, {counted(trace.cards, 'card')}, "
        f"{counted(len(trace.pods), 'pod')}, {runs[0].whole_node_pods} of them for a whole node. "
        "Mean waits, in minutes:"
    )
    yield f"{'':24}{'whole node':>11}{'others':>9}{'moves':>7}{'pods moved':>12}{'work lost':>11}"
    for run in runs:
        yield (
            f"{run.name:24}{minutes(run.whole_node_wait_minutes):>11}"
            f"{minutes(run.other_wait_minutes):>9}{run.moves:7}"
            f"{run.moved_percent:11.2f}%{run.lost_percent:10.2f}%"
        )
