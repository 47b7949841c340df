"""A trace of jobs and teams, in the columns of Microsoft's Philly trace."""

from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Final, NamedTuple

from gpuallot.files.tables import TableRow, read_table
from gpuallot.files.text import InputError, name_of
from gpuallot.model.objects import Metadata
from gpuallot.model.queue import UNLISTED, Cards, Queue, QueueSpec
from gpuallot.model.text import counted, quoted

CARDS_PER_NODE: Final = 8
MAX_NODES: Final = 20_000
MAX_JOBS: Final = 2_000_000
MAX_TEAMS: Final = 10_000

_JOB_COLUMNS: Final = ("timestamp", "duration", "num_gpus", "cluster")
_TEAM_COLUMNS: Final = ("vc", "node_num")
_MAX_CARDS: Final = MAX_NODES * CARDS_PER_NODE
_MAX_SECONDS: Final = 10 * 365 * 86400
_MAX_PRIORITY: Final = 2**31 - 1
_NAMES_SHOWN: Final = 5
# The years 2009 to 2050, as a spreadsheet numbers their days.
_SERIAL_DAYS: Final = range(40_000, 55_000)


class TracedJob(NamedTuple):
    """One row of the jobs. Times are in seconds."""

    # Counted from 0 among the file's data rows.
    row: int
    team: str
    # From the trace's first submission.
    submitted: float
    duration: float
    # What it takes: a job of more than a node takes whole nodes.
    cards: int
    priority: int = 0


class Trace(NamedTuple):
    """Jobs in order of submission, and the cluster that they meet."""

    jobs: Sequence[TracedJob]
    queues: Sequence[Queue]
    nodes: int
    # The first submission, in seconds from 1970.
    epoch: float = 0
    # The rows that are not replayed, each with the cause.
    left_out: Mapping[int, str] = {}

    @property
    def cards(self) -> int:
        return self.nodes * CARDS_PER_NODE


def read_jobs(*, jobs: Path, teams: Path, nodes: int, min_run_seconds: int) -> Trace:
    """Read the two tables. Raises InputError."""
    queues = _read_teams(teams, nodes * CARDS_PER_NODE, min_run_seconds)
    kept, left_out = [], {}
    for number, row in enumerate(read_table(jobs, _JOB_COLUMNS, MAX_JOBS)):
        job = _job(number, row)
        if cause := _unreplayable(job, queues.get(job.team), nodes, name_of(teams)):
            left_out[number] = cause
        else:
            kept.append(job)
    if not kept:
        raise InputError(f"{name_of(jobs)}: no job is left to replay: {remarks(left_out)[0]}")
    times = [job.submitted for job in kept]
    if all(int(time) in _SERIAL_DAYS for time in times) and any(time % 1 for time in times):
        raise InputError(
            f"{name_of(jobs)}: timestamps such as {times[0]:g} look like a spreadsheet's days; "
            "save them as 2017-10-09 19:01:55, or as seconds from the first job"
        )
    epoch = min(times)
    kept = [job._replace(submitted=job.submitted - epoch) for job in kept]
    kept.sort(key=lambda job: job.submitted)
    return Trace(kept, list(queues.values()), nodes, epoch, left_out)


def remarks(left_out: Mapping[int, str]) -> list[str]:
    """What was left out and why, in a few lines."""
    causes = Counter(left_out.values()).most_common()
    lines = [f"{counted(count, 'job')} left out: {cause}" for cause, count in causes[:_NAMES_SHOWN]]
    if others := sum(count for _, count in causes[_NAMES_SHOWN:]):
        lines.append(f"{counted(others, 'more job')} left out; `-o json` has each cause")
    return lines


def _job(number: int, row: TableRow) -> TracedJob:
    cards = row.number("num_gpus", _MAX_CARDS)
    if cards > CARDS_PER_NODE:
        cards += -cards % CARDS_PER_NODE
    return TracedJob(
        row=number,
        team=row.text("cluster"),
        submitted=row.moment("timestamp"),
        duration=float(row.decimal("duration", _MAX_SECONDS)),
        cards=cards,
        priority=row.signed("priority", _MAX_PRIORITY) if row.cells.get("priority") else 0,
    )


def _unreplayable(job: TracedJob, queue: Queue | None, nodes: int, teams: str) -> str | None:
    if queue is None:
        return f"{teams} has no team {quoted(job.team)}"
    if not job.cards:
        return "num_gpus is 0"
    if job.cards > nodes * CARDS_PER_NODE:
        return f"num_gpus is more than the cluster's {nodes * CARDS_PER_NODE} cards"
    limit = queue.spec.limit
    if limit and limit.cards is not None and job.cards > limit.cards:
        return f"num_gpus is more than the limit of team {quoted(job.team)}"
    return None


def _read_teams(path: Path, cards: int, min_run_seconds: int) -> dict[str, Queue]:
    rows: dict[str, TableRow] = {}
    weights: dict[str, Fraction] = {}
    for row in read_table(path, _TEAM_COLUMNS, MAX_TEAMS):
        name = row.text("vc")
        if name in rows:
            raise row.error(f"team {quoted(name)} is listed twice")
        if name == UNLISTED:
            raise row.error(f"{quoted(name)} can't be the name of a team")
        rows[name], weights[name] = row, row.decimal("node_num", _MAX_CARDS)
        if not weights[name]:
            raise row.error("node num is 0; it is the team's weight, so make it more than that")
    total = sum(weights.values())
    queues = {}
    for name, row in rows.items():
        quota, limit = _cards(row, "quota"), _cards(row, "limit")
        if quota is not None and limit is not None and limit < quota:
            raise row.error(f"its limit ({limit:g}) is under its quota ({quota:g})")
        if quota is None:
            quota = min(weights[name] * cards // total, cards if limit is None else limit)
        spec = QueueSpec(
            quota=Cards(quota),
            limit=None if limit is None else Cards(limit),
            weight=float(weights[name]),
            min_run_seconds=min_run_seconds,
        )
        queues[name] = Queue(metadata=Metadata(name=name), spec=spec)
    return queues


def _cards(row: TableRow, column: str) -> float | None:
    return float(row.decimal(column, _MAX_CARDS)) if row.cells.get(column) else None
