"""`explain` and `doctor` as text. Nothing in it is read as markup, and all of it is escaped."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Final

from rich.text import Text

from gpuallot.model.text import counted, printable
from gpuallot.model.usage import cards_text, millionths
from gpuallot.views.doctor import Diagnosis
from gpuallot.views.explanation import Explanation, HeldCard, JobReport, Obstacle, Occupant
from gpuallot.views.queue_row import QueueRow
from gpuallot.views.state import is_idle
from gpuallot.views.times import age_text
from gpuallot.views.workload import Summary
from gpuallot.views.wrapping import wrapped

_NAMED: Final = 4
_OCCUPANTS: Final = 8
_FINDINGS_A_CHECK: Final = 10
_STYLES: Final = {
    **dict.fromkeys(("ok", "placed", "fits", "runs", "starts"), "green"),
    **dict.fromkeys(("warning", "waits", "held", "suspended", "evicts"), "yellow"),
    **dict.fromkeys(("fault", "refused", "partial", "bad"), "bold red"),
}


def explanation_lines(about: Explanation, width: int) -> Iterator[Text]:
    yield from _headline(about, f"{about.namespace}/{about.name}", width)
    yield from _details(about, width)


def summary_lines(about: Summary, width: int) -> Iterator[Text]:
    yield from _headline(about, f"{about.namespace}/{about.kind.lower()}/{about.name}", width)
    yield from _sections({"What to do": list(_fixes(about.obstacles, about.reason))}, width)
    for gang in about.gangs:
        yield Text()
        lead, style = f"{gang.state}  ", _STYLES[gang.state]
        yield from wrapped(f"gang {gang.name}: {gang.reason}", width, lead, style)
        fixes = {"What to do": list(_fixes(gang.obstacles, gang.reason))}
        yield from _sections(fixes | _of_job(gang, gang.reason), width)
    yield from _sections({"Queue": list(_queue(about.queues))}, width)
    for group in about.groups:
        first, count = group.explanation, len(group.pods)
        yield Text()
        if count == 1 or first.outcome in ("waits", "held", "fits", "refused"):
            alike = f" and {counted(count - 1, 'more pod')} like it" if count > 1 else ""
            yield from _headline(first, f"{first.name}{alike}", width)
            yield from _details(first, width)
        else:
            wanted = "; ".join(f"{name}: {text}" for name, text in first.request.items())
            subject = f"{counted(count, 'pod')} ({wanted})" if wanted else counted(count, "pod")
            line = f"{subject}: {_some(group.pods)}"
            if group.nodes:
                line += f"; on {_some(group.nodes)}"
            if group.idle:
                line += f"; idle: {_some(group.idle)}"
            yield from wrapped(line, width, f"{first.outcome}  ", _STYLES.get(first.outcome, "dim"))
    for each in about.templates:
        yield Text()
        yield from _headline(each, f"{each.name}, if it were made now", width)
        yield from _details(each, width)
    rest = {
        "Not explained": [("", _some(about.others))],
        "Not seen": [("", gap) for gap in about.gaps],
    }
    yield from _sections(rest, width)


def _headline(about: Explanation | Summary, subject: str, width: int) -> Iterator[Text]:
    style = _STYLES.get(about.outcome, "dim")
    return wrapped(f"{subject}: {about.reason}", width, f"{about.outcome}  ", style)


def _fixes(obstacles: Sequence[Obstacle], headline: str) -> Iterator[tuple[str, str]]:
    for each in obstacles:
        if each.cause not in headline:
            yield "", each.cause
        yield "" if each.cause in headline else "  ", each.fix


def _details(about: Explanation, width: int) -> Iterator[Text]:
    job = about.job
    sections = {
        "What to do": list(
            _fixes([*(job.obstacles if job else ()), *about.obstacles], about.reason)
        ),
        "Request": [("", f"{name}: {wanted}") for name, wanted in about.request.items()],
        "Cards": [("", _held(card)) for card in about.cards],
        "Idle": [("", _idle(about))],
        "Why not": list(_causes(about)),
        "Would fit now": list(_alternatives(about)),
        **(_of_job(job, about.reason) if job else {}),
        "Queue": list(_queue(about.queues)),
        "Notes": [("", remark) for remark in about.remarks],
        f"The {'kubelet' if about.node else 'scheduler'} says": [("", about.said or "")],
        "Not seen": [("", gap) for gap in about.gaps],
    }
    return _sections(sections, width)


def _of_job(job: JobReport, headline: str) -> dict[str, list[tuple[str, str]]]:
    """`headline` is not said again."""
    members, is_gang = job.members, job.kind == "gang"
    needs = f"; it needs {members.minimum} together" if members.minimum else ""
    facts = {
        "state": job.reason if is_gang and job.reason not in headline else "",
        "members": f"{members.exist} exist, {members.bound} bound{needs}" if is_gang else "",
        "missing": job.missing if is_gang and job.missing and job.missing not in headline else "",
        "in line": f"{job.line.place} of {job.line.of}: {job.line.why}" if job.line else "",
        "waited": "" if job.waited_seconds is None else age_text(job.waited_seconds),
        "kept": _some(job.kept),
    }
    in_the_way = [("", _occupant(each)) for each in job.in_the_way[:_OCCUPANTS]]
    if more := len(job.in_the_way[_OCCUPANTS:]):
        in_the_way.append(("", f"and {more} more; -o json has all"))
    return {
        f"Gang {job.name}" if is_gang else "The line": [
            (f"{name:9}", text) for name, text in facts.items()
        ],
        "In its way": in_the_way,
        "Control says": [("", job.said or "")],
    }


def _occupant(each: Occupant) -> str:
    facts = (
        _cards(each.cards),
        f"priority {each.priority}",
        each.queue and f"queue {each.queue}",
        each.gang and f"gang {each.gang}",
    )
    return f"{each.pod} on {each.node} ({', '.join(filter(None, facts))})"


def _queue(rows: Sequence[QueueRow]) -> Iterator[tuple[str, str]]:
    """The pod's own comes first."""
    for row in reversed(rows):
        limit = "no limit" if row.limit is None else f"limit {_cards(row.limit)}"
        holds = f"granted {_cards(row.granted)}"
        if row.borrowed:
            holds += f", of which {_cards(row.borrowed)} borrowed"
        figures = f"quota {_cards(row.quota)}, {limit}; {holds}; {row.waiting} waiting"
        yield f"{row.name}: " if row is rows[-1] else f"under {row.name}: ", figures
        yield "  ", row.note or ""


def _cards(cards: float) -> str:
    return cards_text(millionths(cards))


def _sections(sections: Mapping[str, list[tuple[str, str]]], width: int) -> Iterator[Text]:
    for title, rows in sections.items():
        if any(text for _, text in rows):
            yield from (Text(), Text(printable(title), "bold"))
            for lead, text in rows:
                yield from wrapped(text, width, f"  {lead}")


def _idle(about: Explanation) -> str:
    if not is_idle(about.idle_seconds):
        return ""
    text = f"It has done no work on its cards for {age_text(about.idle_seconds or 0)}."
    if about.idle_timeout_seconds is None:
        return text
    timeout = age_text(about.idle_timeout_seconds)
    return f"{text} After {timeout} of that, it is evicted if another pod waits for its room."


def _held(card: HeldCard) -> str:
    which = card.uuid if card.index is None else f"card {card.index}, {card.model}, {card.uuid}"
    text = f"{card.container}: {which} ({card.amount})"
    used = {"{} MiB": card.used_mib, "{}% compute": card.used_compute}
    if known := [form.format(figure) for form, figure in used.items() if figure is not None]:
        text += f"; it uses {' and '.join(known)}"
    if card.neighbours:
        text += f"; beside {_some(card.neighbours)}"
    if card.free_mib is not None and card.amount != "whole":
        text += f"; {card.free_mib} MiB of the card is not granted"
    return f"{text}; {card.trouble}" if card.trouble else text


def _causes(about: Explanation) -> Iterator[tuple[str, str]]:
    counts = [counted(len(group.nodes), "node") for group in about.causes]
    indent = max(map(len, counts), default=0) + 2
    for count, group in zip(counts, about.causes, strict=True):
        yield count.ljust(indent), group.cause
        nearest = "nearest, " if len(group.nodes) > 1 else ""
        yield " " * indent, f"{nearest}{group.nodes[0]}: {group.reason}"


def _alternatives(about: Explanation) -> Iterator[tuple[str, str]]:
    for option in about.alternatives:
        yield "", f"{option.change}, on {option.node}"
        for name, wanted in option.request.items():
            limits = ", ".join(f"{key}: {value}" for key, value in option.limits[name].items())
            yield "  ", f"{name}: {f'limits: {{{limits}}}' if limits else wanted}"


def diagnosis_lines(diagnosis: Diagnosis, width: int) -> Iterator[Text]:
    passed = [check.name for check in diagnosis.checks if check.result == "ok"]
    yield from wrapped(", ".join(passed), width, "ok       ", _STYLES["ok"])
    skipped = defaultdict(list)
    for check in diagnosis.checks:
        if check.skipped:
            skipped[check.skipped].append(check.name)
    for why, checks in skipped.items():
        yield from wrapped(f"{', '.join(checks)}: {why}", width, "skipped  ", "dim")
    seen: Counter[str] = Counter()
    for entry in diagnosis.findings:
        seen[entry.check] += 1
        if seen[entry.check] <= _FINDINGS_A_CHECK:
            yield Text()
            lead, style = f"{entry.level:8} ", _STYLES.get(entry.level, "")
            yield from wrapped(f"{entry.check}: {entry.problem}", width, lead, style)
            yield from wrapped(_some(entry.where), width, "  where  ", "dim")
            yield from wrapped(entry.fix, width, "  fix    ", "dim")
    yield Text()
    for name, count in seen.items():
        more = count - _FINDINGS_A_CHECK
        if more > 0:
            yield from wrapped(f"{name}: {counted(more, 'more finding')}; -o json has all", width)
    levels = Counter(entry.level for entry in diagnosis.findings)
    totals = ", ".join(counted(levels[level], level) for level in ("fault", "warning"))
    yield Text(f"{totals}, {counted(diagnosis.nodes, 'GPU node')} seen")


def _some(places: Sequence[str]) -> str:
    rest = len(places) - _NAMED
    return ", ".join(places[:_NAMED]) + (f", and {rest} more" if rest > 0 else "")
