"""The report, for a person to read."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Final

import msgspec
from msgspec.structs import replace

from gpuallot.migrate.report import Report
from gpuallot.migrate.steps import Step
from gpuallot.model.text import counted, printable

_WIDTH: Final = 100
_NAMED: Final = 5
_NO_QUEUES: Final = (
    "no Queue of KAI's or Volcano's was found; a dump needs queues.scheduling.run.ai or "
    "queues.scheduling.volcano.sh"
)


def lines(report: Report) -> Iterator[str]:
    """The whole report, as lines of text."""
    yield "Found"
    for found in report.managers:
        nodes = counted(len(found.nodes), "node") + (
            f" ({_some(found.nodes)})" if found.nodes else ""
        )
        yield from _wrapped(f"{found.name}: {nodes}, {counted(found.pods, 'pod')}", 2)
        for workload in found.workloads:
            yield from _wrapped(workload, 4)
        settings = (f"{name}={value}" for name, value in found.settings.items() if value)
        yield from _wrapped(", ".join(settings), 4)
    if report.switched:
        yield from _wrapped(
            f"gpuallot: {counted(len(report.switched), 'node')} ({_some(report.switched)})", 2
        )
    if not report.managers:
        yield "  No other GPU manager."
    for gap in report.gaps:
        yield from _wrapped(f"Note: {gap}", 2)
    yield from _queues(report)
    if not report.managers:
        return
    yield from ("", "The equivalent configuration")
    yield from (f"  {line}" for line in _yaml(report.config))
    yield from ("", "What will behave differently")
    for change in report.differences:
        yield from _wrapped(f"{change.manager}, {change.name} ({change.verdict}): {change.text}", 2)
        if change.places:
            yield from _wrapped(f"In: {_some(change.places)}", 4)
    yield from ("", "Forward", *_numbered(report.forward))
    yield from ("", "Back, for one node", *_numbered(report.back))


def _queues(report: Report) -> Iterator[str]:
    if report.queues or report.queue_notes:
        yield from ("", "Queues, which `gpuallot migrate -o queues` prints")
        yield from _wrapped(_some([each["metadata"]["name"] for each in report.queues]), 2)
        for note in report.queue_notes:
            yield from _wrapped(f"Note: {note}", 2)


def config_lines(report: Report) -> Iterator[str]:
    """The configuration as a file. Comments say what it rests on, for want of the report."""
    yield from (printable(f"# Note: {gap}") for gap in report.gaps)
    yield from _yaml(report.config)


def values_lines(report: Report) -> Iterator[str]:
    """The chart's values as a file, with the same comments."""
    return config_lines(replace(report, config=report.values))


def queue_lines(report: Report) -> Iterator[str]:
    """Our Queues as a file to apply, with what to know first as comments."""
    notes = report.queue_notes if report.queues or report.queue_notes else [_NO_QUEUES]
    yield from (printable(f"# Note: {note}") for note in (*report.gaps, *notes))
    for manifest in report.queues:
        yield from ("---", *_yaml(manifest))


def _yaml(value: object) -> Iterator[str]:
    return map(printable, msgspec.yaml.encode(value).decode().splitlines())


def _numbered(steps: Sequence[Step]) -> Iterator[str]:
    for number, step in enumerate(steps, 1):
        yield from _wrapped(f"{number}. {step.text}", 2, 3)
        # Never wrapped, so that they can be pasted.
        yield from (f"       {printable(command)}" for command in step.commands)


def _some(items: Sequence[str]) -> str:
    rest = f" and {len(items) - _NAMED} more" if len(items) > _NAMED else ""
    return ", ".join(items[:_NAMED]) + rest


def _wrapped(text: str, indent: int, hanging: int = 2) -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + hanging),
        break_long_words=False,
        break_on_hyphens=False,
    )
