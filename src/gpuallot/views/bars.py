"""`top` as text. The bars differ by glyph as well as by colour, so they survive NO_COLOR."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Final, Literal, NamedTuple, TypeAlias, TypeVar

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from gpuallot.model.text import counted, printable
from gpuallot.scheduling.census import State
from gpuallot.views.amounts import Amounts, Row
from gpuallot.views.gangs import GangRow
from gpuallot.views.pod_rows import PodRow
from gpuallot.views.queue_row import QueueRow
from gpuallot.views.quotas import QuotaRow
from gpuallot.views.selection import Order, ranked
from gpuallot.views.times import age_text
from gpuallot.views.top import CardRow, GroupRow, Top
from gpuallot.views.wrapping import wrapped

View: TypeAlias = Literal["all", "nodes", "cards", "pods", "quotas", "gangs", "queues"]
_R = TypeVar("_R", bound=Row)
_T = TypeVar("_T")

_OVERVIEW_ROWS: Final = 10
_OVERVIEW_CARDS: Final = 16
_IDLE_TITLE: Final = " IDLE"
_MEANINGS: Final = ("used", "granted", "over grant", "free")
_STYLES: Final = ("green", "cyan", "red", "dim")
_GLYPHS: Final = "█░▓·"
_ASCII_GLYPHS: Final = "#=!."


class _Line(NamedTuple):
    """What stands left of the bars, and the row that they are drawn from."""

    cells: tuple[str, ...]
    row: Row


class _Cells(NamedTuple):
    """A row of a table that has no bars."""

    texts: tuple[str, ...]
    note: str | None = None


@dataclass
class Drawing:
    """Draws one view of `top` as lines of text, in a given order and width."""

    view: View = "all"
    order: Order = "name"
    width: int = 80
    unicode: bool = True

    def lines(self, top: Top, window: slice = slice(None)) -> Iterator[Text]:
        """Draw the view.

        `window` picks the rows of a single table, so that a screen costs only what it shows.
        """
        yield from self._summary(top)
        overview = self.view == "all"
        if overview:
            window = slice(_OVERVIEW_ROWS)
            yield from self._table("MODEL CARDS FREE", top.models, _group_cells, slice(None))
        if self.view in ("all", "nodes"):
            yield from self._table("NODE CARDS FREE", top.nodes, _group_cells, window)
        if self.view == "cards" or (overview and len(top.cards) <= _OVERVIEW_CARDS):
            shown = slice(None) if overview else window
            yield from self._table("NODE CARD STATE", top.cards, _card_cells, shown)
        if self.view in ("all", "pods"):
            yield from self._table("POD ON", top.pods, _pod_cells, window)
        if self.view == "pods" and not top.pods:
            yield from (Text(), Text("no pods", "dim"))
        if self.view in ("all", "quotas"):
            quotas = sorted(top.quotas, key=lambda row: not row.note)
            yield from self._list("quotas", "QUOTA KEY GRANTED/LIMIT", quotas, _quota_cells, window)
        if self.view in ("all", "gangs"):
            gangs = sorted(top.gangs, key=lambda row: not row.note)
            titles = "GANG STATE BOUND/PODS/MIN CARDS NODES AGE"
            yield from self._list("gangs", titles, gangs, _gang_cells, window)
        if self.view in ("all", "queues"):
            titles = "QUEUE QUOTA LIMIT GRANTED BORROWED WAITING"
            yield from self._list("queues", titles, top.queues, _queue_cells, window)

    def _list(
        self,
        view: View,
        heading: str,
        rows: Sequence[_T],
        cells: Callable[[_T], list[_Cells]],
        window: slice,
    ) -> Iterator[Text]:
        """Draw a table with no bars."""
        titles, shown = heading.split(), rows[window]
        if not shown:
            if self.view == view and not rows:
                yield from (Text(), Text(f"no {view}", "dim"))
            return
        lines = [(list(map(printable, texts)), note) for row in shown for texts, note in cells(row)]
        columns = zip(titles, *(texts for texts, _ in lines), strict=True)
        widths = [max(map(cell_len, column)) for column in columns]
        while sum(widths) + 2 * len(widths) > max(self.width, 4 * len(widths), 30):
            widths[widths.index(max(widths))] -= 1
        yield from (Text(), Text("  ".join(map(self._fitted, titles, widths)).rstrip(), "bold"))
        for texts, note in lines:
            yield Text("  ".join(map(self._fitted, texts, widths)).rstrip())
            yield from self._note(note)
        more = len(rows) - len(shown)
        if self.view == "all" and more:
            yield Text(f"and {more} more: gpuallot top {view}", "dim")

    def _note(self, note: str | None) -> Iterator[Text]:
        return (Text(line.plain, "yellow") for line in wrapped(note or "", self.width, "  ! "))

    def _summary(self, top: Top) -> Iterator[Text]:
        states = top.cluster.states
        cards = ", ".join(f"{states[state]} {state}" for state in State if state in states)
        waiting = sum(pod.state == "waits" for pod in top.pods)
        text = f"{counted(len(top.pods) - waiting, 'pod')} with cards, {waiting} waiting"
        if top.nodes:
            counts = f"{counted(len(top.nodes), 'node')}, {counted(top.cluster.cards, 'card')}"
            text = f"{counts}{f' ({cards})' if cards else ''}; {text}"
        yield from wrapped(text, self.width)
        glyphs = _GLYPHS if self.unicode else _ASCII_GLYPHS
        key = zip(glyphs, _STYLES, _MEANINGS, strict=True)
        legend = [Text.assemble((glyph, style), f" {meaning}") for glyph, style, meaning in key]
        legend.append(Text("used/granted/total", "dim"))
        if any(pod.background for pod in top.pods):
            legend.append(Text("bg background", "dim"))
        yield Text("  ").join(legend)
        for gap in top.gaps:
            yield from wrapped(gap, self.width, "not seen: ", "yellow")

    def _table(
        self, titles: str, rows: Sequence[_R], cells: Callable[[_R], tuple[str, ...]], window: slice
    ) -> Iterator[Text]:
        shown = ranked(rows, self.order)[window]
        if not shown:
            return
        pods = isinstance(shown[0], PodRow)
        lines = [_Line(tuple(map(printable, cells(row))), row) for row in shown]
        memory = [_figures(line.row.memory, 1024, total=not pods) for line in lines]
        compute = [_compute_figures(line.row) for line in lines]
        bar = 10 if self.width < 100 else 20
        memory_width, compute_width = (max(3, *map(len, each)) for each in (memory, compute))
        columns = list(zip(titles.split(), *(line.cells for line in lines), strict=True))
        widths = [max(map(cell_len, column)) for column in columns]
        idle_title = _IDLE_TITLE if pods else ""
        fixed = memory_width + compute_width + len(widths) + 5 + len(idle_title)
        # Bars give way to names, down to a size that still tells something.
        bar = max(6, min(bar, (self.width - fixed - sum(widths)) // 2))
        while sum(widths) > max(self.width - fixed - 2 * bar, 6 * len(widths)):
            widths[widths.index(max(widths))] -= 1

        def left(texts: Sequence[str]) -> str:
            return " ".join(map(self._fitted, texts, widths)) + "  "

        heads = f"{'MEMORY':{bar}} {'GiB':>{memory_width}}  {'COMPUTE':{bar + 1}}"
        heads += f"{'%':>{compute_width}}{idle_title}"
        yield from (Text(), Text(f"{left(titles.split())}{heads}", "bold"))
        for line, mib, percent in zip(lines, memory, compute, strict=True):
            row, text = line.row, Text(left(line.cells))
            if isinstance(row, PodRow) and row.state == "waits":
                name = self._fitted(line.cells[0], widths[0])
                yield from wrapped(row.note or "", self.width, f"{name} ", "yellow")
                continue
            self._bar(text, row.memory, bar, limited=True)
            text.append(f" {mib:>{memory_width}}  ")
            # Compute that nobody reserved is anybody's to use.
            self._bar(
                text, row.compute, bar, limited=isinstance(row, PodRow) and not row.memory.total
            )
            yield text.append(f" {percent:>{compute_width}}{_idle_cell(row)}")
            yield from self._note(row.note)
        more = len(rows) - len(shown)
        if self.view == "all" and more:
            yield Text(f"and {more} more: gpuallot top {'pods' if pods else 'nodes'}", "dim")

    def _fitted(self, text: str, width: int) -> str:
        """Cut in the middle: replicas' and nodes' names differ at the end."""
        if cell_len(text) > width:
            tail = width // 2
            text = f"{text[: width - tail - 1]}{'…' if self.unicode else '~'}{text[-tail:]}"
        return set_cell_size(text, width)

    def _bar(self, text: Text, amounts: Amounts, width: int, *, limited: bool) -> None:
        def cells(amount: int | None) -> int:
            whole = max(amounts.total, amounts.used or 0)
            return min(width, max(1, round(width * amount / whole))) if amount and whole else 0

        used, granted = cells(amounts.used), cells(amounts.granted)
        over = max(0, used - granted) if limited and amounts.granted is not None else 0
        counts = used - over, max(0, granted - used), over, width - max(used, granted)
        glyphs = _GLYPHS if self.unicode else _ASCII_GLYPHS
        for glyph, style, count in zip(glyphs, _STYLES, counts, strict=True):
            if count:
                text.append(glyph * count, style)


def _figures(amounts: Amounts, unit: int, *, total: bool, of_total: bool = False) -> str:
    """Used, granted and perhaps the total."""
    scale = amounts.total / 100 if of_total and amounts.total else unit

    def shown(amount: int | None) -> str:
        if amount is None:
            return "-"
        decimals = 1 if unit > 1 and 0 < amount < 9.95 * scale else 0
        return f"{amount / scale:.{decimals}f}"

    figures = f"{shown(amounts.used)}/{shown(amounts.granted)}"
    return f"{figures}/{shown(amounts.total)}" if total else figures


def _compute_figures(row: Row) -> str:
    """A share that reserves no compute may use any that is left, which a 0 would seem to forbid."""
    figures = _figures(row.compute, 1, total=False, of_total=not isinstance(row, PodRow))
    if isinstance(row, PodRow) and row.background:
        return f"{figures.partition('/')[0]}/bg"
    uncapped = row.compute.granted == 0 and row.memory.granted
    return f"{figures.removesuffix('/0')}/any" if uncapped else figures


def _quota_cells(row: QuotaRow) -> list[_Cells]:
    return [_Cells((f"{row.namespace}/{row.name}", row.key, _of_limit(row)), row.note)]


def _gang_cells(row: GangRow) -> list[_Cells]:
    members = f"{row.bound}/{row.pods}/{row.minimum or '-'}"
    figures = members, _cards(row.cards), str(len(row.nodes)), age_text(row.age_seconds)
    return [_Cells((f"{row.namespace}/{row.name}", row.state, *figures), row.note)]


def _queue_cells(row: QueueRow) -> list[_Cells]:
    """Indented by its depth, with a line below it for each model that it names."""
    indent = "  " * row.depth
    figures = map(_cards, (row.quota, row.limit, row.granted, row.borrowed))
    lines = [_Cells((f"{indent}{row.name}", *figures, str(row.waiting)), row.note)]
    for each in row.models:
        figures = map(_cards, (each.quota, each.limit, each.granted))
        lines.append(_Cells((f"{indent}  of {each.model}", *figures, "", "")))
    return lines


def _cards(cards: float | None) -> str:
    return "-" if cards is None else f"{cards:.3f}".rstrip("0").rstrip(".")


def _of_limit(row: QuotaRow) -> str:
    if row.unit == "MiB":
        return f"{_figures(Amounts(0, row.limit, row.used), 1024, total=False)} GiB"
    return f"{'-' if row.used is None else row.used}/{row.limit}{row.unit}"


def _group_cells(row: GroupRow) -> tuple[str, ...]:
    free = "-" if row.memory.granted is None else str(row.states.get(State.FREE, 0))
    return row.name, str(row.cards), free


def _card_cells(row: CardRow) -> tuple[str, ...]:
    shared = row.state is State.SHARED and row.shares
    card = f"{row.index} {row.mig.profile}" if row.mig else str(row.index)
    return row.node, card, counted(shared, "share") if shared else row.state or "-"


def _pod_cells(row: PodRow) -> tuple[str, ...]:
    first, last = row.indices[:1], row.indices[-1:]
    run = len(row.indices) > 2 and row.indices == list(range(first[0], last[0] + 1))
    cards = f"{first[0]}-{last[0]}" if run else ",".join(map(str, row.indices))
    return f"{row.namespace}/{row.name}", f"{row.node or ''}:{cards}".rstrip(":")


def _idle_cell(row: Row) -> str:
    if not isinstance(row, PodRow):
        return ""
    idle = "-" if row.idle_seconds is None else age_text(row.idle_seconds)
    return idle.rjust(len(_IDLE_TITLE))
