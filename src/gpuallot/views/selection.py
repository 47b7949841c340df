"""Which rows of `top` are shown, and in what order."""

import re
from collections.abc import Callable, Sequence
from typing import Final, Literal, NamedTuple, TypeAlias, TypeVar

from msgspec.structs import replace

from gpuallot.files.text import InputError
from gpuallot.model.objects import LABEL_KEY, LABEL_WORD, LabelSelector, Requirement
from gpuallot.model.text import counted, quoted
from gpuallot.views.amounts import Row
from gpuallot.views.pod_rows import PodRow
from gpuallot.views.state import ClusterState
from gpuallot.views.times import read_duration
from gpuallot.views.top import Top

Order: TypeAlias = Literal["name", "granted", "used", "compute", "idle"]
_R = TypeVar("_R", bound=Row)

_TERM: Final = re.compile(
    rf"(?P<absent>!\s*)?(?P<key>{LABEL_KEY.pattern})"
    rf"(?:\s*(?P<sign>==?|!=|[<>])\s*(?P<value>{LABEL_WORD})?"
    rf"|\s+(?P<word>in|notin)\s*\((?P<values>\s*{LABEL_WORD}\s*(?:,\s*{LABEL_WORD}\s*)*)\))?",
    re.ASCII,
)
_OPERATORS: Final = {
    **dict.fromkeys(("=", "==", "in"), "In"),
    **dict.fromkeys(("!=", "notin"), "NotIn"),
    ">": "Gt",
    "<": "Lt",
}


class Selection(NamedTuple):
    """What the flags narrow `top` to. None narrows nothing."""

    card: str | None = None
    labels: LabelSelector | None = None
    idle_seconds: float | None = None

    @property
    def is_of_pods(self) -> bool:
        return self.labels is not None or self.idle_seconds is not None


def read_selection(*, card: str | None, labels: str | None, idle_for: str | None) -> Selection:
    """The flags' words as a selection. Raises InputError."""
    if card == "":
        raise InputError("--card needs an index, a UUID or the start of one")
    return Selection(
        card=card,
        labels=None if labels is None else _read_selector(labels),
        idle_seconds=None if idle_for is None else read_duration(idle_for, "--idle-for"),
    )


def _read_selector(text: str) -> LabelSelector:
    """In kubectl's spelling. Commas between brackets part values, and others part terms."""
    terms = re.split(r",(?![^(]*\))", text) if text.strip() else []
    return LabelSelector(match_expressions=tuple(_read_term(term.strip()) for term in terms))


def _read_term(text: str) -> Requirement:
    term = _TERM.fullmatch(text)
    operator = term and (term["sign"] or term["word"])
    if term is None or (operator and term["absent"]):
        raise InputError(
            f"--selector: {quoted(text)} is no term of a label selector; write app=serve, "
            "app!=serve, 'app in (a,b)', app or '!app'"
        )
    if not operator:
        return Requirement(term["key"], "DoesNotExist" if term["absent"] else "Exists")
    values = (term["values"] or term["value"] or "").split(",")
    return Requirement(term["key"], _OPERATORS[operator], tuple(map(str.strip, values)))


def narrowed(top: Top, selection: Selection, cluster: ClusterState) -> Top:
    """Keep the selected pods and cards. The other tables stay as they are."""
    cards, pods, gaps = top.cards, top.pods, top.gaps
    if word := selection.card:
        cards = [card for card in cards if _names_card(word, [card.index], [card.uuid])]
        pods = [pod for pod in pods if _names_card(word, pod.indices, pod.cards)]
        if word.isdecimal() and cluster.gpu_nodes is None:
            gaps = [*gaps, "cards' indices are in the GPUNodes; give --card a UUID"]
    if selection.labels:
        chosen = {p.full_name for p in cluster.pods if selection.labels.selects(p.metadata.labels)}
        pods = [pod for pod in pods if f"{pod.namespace}/{pod.name}" in chosen]
    if selection.idle_seconds is not None:
        if unread := sum(pod.state == "granted" and pod.idle_seconds is None for pod in pods):
            gaps = [*gaps, f"the idle time of {counted(unread, 'pod')}, for want of readings"]
        pods = [pod for pod in pods if (pod.idle_seconds or 0) >= max(selection.idle_seconds, 1)]
    return replace(top, cards=cards, pods=pods, gaps=gaps)


def _names_card(word: str, indices: Sequence[int], uuids: Sequence[str]) -> bool:
    if word.isdecimal():
        return word in map(str, indices)
    return any(uuid.lower().startswith(word.lower()) for uuid in uuids)


def _by_idleness(row: Row) -> tuple[float, ...]:
    """The longest idle, then the least busy. Use that isn't known is no proof of idleness."""
    seconds = (row.idle_seconds or 0) if isinstance(row, PodRow) else 0
    granted, busy = row.memory.granted or 0, row.compute.used
    if not granted or (busy is None and not seconds):
        return (1,)
    # A pod's total is its cap, and a small share that works at its cap is far from idle.
    return 0, -seconds, (busy or 0) / max(row.compute.total, 1), (row.memory.used or 0) - granted


_KEYS: Final[dict[Order, Callable[[Row], tuple[float, ...]]]] = {
    "name": lambda row: (not row.note,),
    "granted": lambda row: (-(row.memory.granted or 0),),
    "used": lambda row: (-(row.memory.used or 0),),
    "compute": lambda row: (row.compute.used is None, -(row.compute.used or 0)),
    "idle": _by_idleness,
}


def ranked(rows: Sequence[_R], order: Order) -> list[_R]:
    """Sort rows that come in by name. By name, what is amiss comes first."""
    return sorted(rows, key=_KEYS[order])


def in_order(top: Top, order: Order) -> Top:
    """For the JSON, where `name` is by name alone."""
    if order == "name":
        return top
    return replace(
        top,
        models=ranked(top.models, order),
        nodes=ranked(top.nodes, order),
        cards=ranked(top.cards, order),
        pods=ranked(top.pods, order),
    )
