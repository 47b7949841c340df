"""The results of a replay of jobs, as a table and as JSON."""

import json
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Final

import msgspec

from gpuallot.model import names
from gpuallot.model.text import counted, printable
from gpuallot.replay.jobs.figures import Figures, busy_window
from gpuallot.replay.jobs.nodes import node_name
from gpuallot.replay.jobs.simulation import Run, Settings
from gpuallot.replay.jobs.trace import CARDS_PER_NODE, Trace

UNREPORTED: Final = "gpuallot, no reports"
# What a date can hold. A job's end, or a zone's offset, may go beyond that.
_FIRST_DAY: Final = datetime(1, 1, 2, tzinfo=UTC).timestamp()
_LAST_DAY: Final = datetime(9999, 12, 31, tzinfo=UTC).timestamp()


def as_json(
    trace: Trace, settings: Settings, runs: Sequence[Sequence[Run]], figures: Sequence[Figures]
) -> str:
    """The first figures are ours, as are the runs."""
    jobs = [
        {"row": job.row, "runs": [_run(run, job.cards) for run in own]}
        for job, own in sorted(zip(trace.jobs, runs, strict=True), key=lambda each: each[0].row)
    ]
    result = {
        **msgspec.structs.asdict(figures[0]),
        "baselines": figures[1:],
        "checkpoint_seconds": settings.checkpoint_seconds,
        "checkpoints_reported": settings.report_checkpoints,
        "busy": busy_window(trace)._asdict(),
        "quotas": {queue.name: queue.spec.quota.cards for queue in trace.queues},
        "left_out": [{"row": row, "cause": cause} for row, cause in trace.left_out.items()],
        "jobs": jobs,
    }
    return json.dumps(msgspec.to_builtins(result))


def _run(run: Run, cards: int) -> dict[str, object]:
    nodes = {node_name(node): cards // len(run.spot) for node in run.spot}
    return {"start": run.start, "end": run.end, "nodes": nodes}


def as_lines(trace: Trace, settings: Settings, figures: Sequence[Figures]) -> Iterator[str]:
    """A row for each policy, and then one for each team under the first policy."""
    size = f"{counted(trace.nodes, 'node')}, {counted(trace.cards, 'card')}"
    yield f"{size}, {counted(len(trace.jobs), 'job')}. Waits are in hours, and include lost work."
    head = "mean wait", "p99", "large, mean", "in quota, p99", "allocated", "evictions", "work lost"
    yield from _table([("policy", *head), *map(_policy_row, figures)])
    start, end = (_time(trace.epoch + at) for at in busy_window(trace))
    yield f"Large jobs have over {CARDS_PER_NODE} cards. Allocation is from {start} to {end}."
    yield _checkpoints(settings)
    yield ""
    rows = [("team", "quota", "jobs", "mean wait", "p99")]
    for queue in trace.queues:
        waits, quota = figures[0].team_waits[queue.name], f"{queue.spec.quota.cards:g}"
        hours = _hours(waits.mean_hours), _hours(waits.p99_hours)
        rows.append((printable(queue.name), quota, str(waits.jobs), *hours))
    yield from _table(rows)


def _checkpoints(settings: Settings) -> str:
    if not settings.checkpoint_seconds:
        return "Jobs never save their work."
    saving = f"Jobs save their work each {settings.checkpoint_seconds} s"
    if not settings.report_checkpoints:
        return f"{saving}, and don't report that."
    return f"{saving}. Work lost depends on their reporting that in {names.CHECKPOINTED_AT}."


def _policy_row(figures: Figures) -> tuple[str, ...]:
    return (
        figures.policy,
        _hours(figures.wait.mean_hours),
        _hours(figures.wait.p99_hours),
        _hours(figures.large_wait.mean_hours),
        _hours(figures.in_quota_wait.p99_hours),
        f"{figures.allocated_percent:.1f}%",
        str(figures.evictions),
        f"{figures.lost_percent:.2f}%",
    )


def _hours(hours: float | None) -> str:
    return "-" if hours is None else f"{hours:.2f}"


def _time(seconds: float) -> str:
    shown = min(max(seconds, _FIRST_DAY), _LAST_DAY)
    return datetime.fromtimestamp(shown, UTC).strftime("%Y-%m-%d %H:%M")


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "  ".join([name.ljust(first), *map(str.rjust, cells, widths)])
