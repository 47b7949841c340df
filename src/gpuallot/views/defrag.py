"""What `defrag` shows: its moves, the cards that they free, and the pods that it leaves."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Final

from msgspec import Struct
from rich.text import Text

from gpuallot.model.moves import Answer, LeftPod, MoveRecord, Stage
from gpuallot.model.text import counted, printable
from gpuallot.scheduling.cache import Cache
from gpuallot.views.state import ClusterState

_LEFT_IN_TEXT: Final = 20


class CardAt(Struct, frozen=True):
    """A card. `index` is that of `top`, or None for one that its node no longer lists."""

    node: str
    index: int | None
    uuid: str


class MoveRow(Struct, frozen=True):
    """One pod's move."""

    namespace: str
    pod: str
    source: list[CardAt]
    target: list[CardAt]
    stage: Stage
    # Why it waits or has failed.
    problem: str | None


class Report(Struct, frozen=True, rename="camel"):
    """The result of a run, or with `dry_run` what a run would do."""

    dry_run: bool
    moves: list[MoveRow]
    freed: list[CardAt]
    # The cards of the plan that still have a share.
    not_freed: list[CardAt]
    left: list[LeftPod]
    more_left: int
    # What couldn't be read.
    gaps: list[str]

    @property
    def is_complete(self) -> bool:
        return not self.not_freed and all(move.stage is Stage.MOVED for move in self.moves)


def report(
    cluster: ClusterState, answer: Answer, moves: Sequence[MoveRecord], *, dry_run: bool
) -> Report:
    """After a real run, a card counts as freed only if `cluster` shows no share on it."""
    cache = cluster.cache()
    cards = [card for node in answer.frees for card in _cards(cache, node.node, node.cards)]
    taken = [] if dry_run else [card for card in cards if _has_shares(cache, card)]
    rows = [
        MoveRow(
            namespace=move.namespace,
            pod=move.pod,
            source=_cards(cache, move.source.node, move.source.cards),
            target=_cards(cache, move.node, move.holding.charges),
            stage=move.stage,
            problem=move.problem or None,
        )
        for move in moves
    ]
    return Report(
        dry_run=dry_run,
        moves=rows,
        freed=[card for card in cards if card not in taken],
        not_freed=taken,
        left=list(answer.left),
        more_left=answer.more_left,
        gaps=cluster.gaps,
    )


def _cards(cache: Cache, node: str, uuids: Iterable[str]) -> list[CardAt]:
    spec = cache.spec(node)
    indices = {card.uuid: index for index, card in enumerate(spec.cards if spec else ())}
    return [CardAt(node, indices.get(uuid), uuid) for uuid in uuids]


def _has_shares(cache: Cache, card: CardAt) -> bool:
    """A waiting pod may have taken the card whole already, which is what it was freed for."""
    ledger = cache.ledger(card.node)
    used = ledger.used.get(card.uuid) if ledger else None
    return used is not None and used.shares > 0 and not used.whole


def state_of(move: MoveRecord) -> str:
    """How far the move has come, as a clause."""
    return {
        Stage.PLANNED: f"waits, since {move.problem}" if move.problem else "has its new place",
        Stage.EVICTED: f"evicted; its place on {move.node} waits for its replacement",
        Stage.PLACED: f"its replacement is on {move.node}; waiting for the old pod to end",
        Stage.MOVED: move.problem or "moved",
        Stage.FAILED: f"not moved: {move.problem}",
    }[move.stage]


def lines(report: Report) -> Iterator[Text]:
    """The report for a terminal."""
    return (Text(printable(line)) for line in _lines(report))


def _lines(report: Report) -> Iterator[str]:
    freed, moved = counted(len(report.freed), "card"), counted(len(report.moves), "pod")
    if not report.moves:
        yield "No move would free a card."
    elif report.dry_run:
        yield f"Moving {moved} would free {freed}: {_listed(report.freed)}"
    else:
        done = counted(sum(move.stage is Stage.MOVED for move in report.moves), "pod")
        yield f"Moved {done} and freed {freed}: {_listed(report.freed)}".removesuffix(": ")
    for move in report.moves:
        line = f"  {move.namespace}/{move.pod}: {_listed(move.source)} -> {_listed(move.target)}"
        if not (report.dry_run or move.stage is Stage.MOVED):
            line += f" (not done: {move.problem or 'the time was up, and control goes on with it'})"
        yield line
    if report.not_freed:
        yield f"Still shared: {_listed(report.not_freed)}"
    if report.left:
        yield "Left in place:"
    for each in report.left[:_LEFT_IN_TEXT]:
        yield f"  {each.namespace}/{each.pod} on {each.node}: {each.reason}"
    if more := len(report.left[_LEFT_IN_TEXT:]) + report.more_left:
        yield f"  and {more} more, which `--dry-run -o json` lists"
    yield from (f"Note: {gap}." for gap in report.gaps)


def _listed(cards: Sequence[CardAt]) -> str:
    by_node: dict[str, list[str]] = {}
    for card in cards:
        by_node.setdefault(card.node, []).append(
            card.uuid if card.index is None else str(card.index)
        )
    return "; ".join(
        f"{node} {'card' if len(names) == 1 else 'cards'} {', '.join(names)}"
        for node, names in by_node.items()
    )
