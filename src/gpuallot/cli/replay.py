"""`gpuallot replay`: its options, its progress and what it prints."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter, validators

from gpuallot.cli.options import ConfigFile

if TYPE_CHECKING:
    from gpuallot.replay.experiment import Result
    from gpuallot.replay.scenario import Scenario

_Policy = Literal["fit", "pack", "spread", "fgd", "best-fit", "bestfit", "least-allocated"]
_COMPARED = ("fit", "fgd", "best-fit", "least-allocated")
_FEW_CARDS = 500

_Seconds = Annotated[int, Parameter(validator=validators.Number(gte=0, lte=2**31 - 1))]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class JobTrace:
    """A trace of jobs and teams, and how they behave."""

    jobs: Annotated[
        Path | None,
        Parameter(
            help="In place of FILES: replay this CSV of jobs over time, through the teams' queues.",
            allow_leading_hyphen=True,
        ),
    ] = None
    teams: Annotated[Path | None, Parameter(help="With `--jobs`: a CSV of the teams.")] = None
    nodes: Annotated[int | None, Parameter(help="With `--jobs`: how many nodes of 8 cards.")] = None
    min_run_seconds: Annotated[
        _Seconds, Parameter(help="With `--jobs`: every queue's `minRunSeconds`.")
    ] = 600
    checkpoint_seconds: Annotated[
        _Seconds, Parameter(help="With `--jobs`: how often jobs save their work. 0 is never.")
    ] = 1800
    report_checkpoints: Annotated[
        bool,
        Parameter(
            help="With `--jobs`: they set `gpuallot.io/checkpointed-at` each time, "
            "unless you give `--no-report-checkpoints`.",
            negative="--no-report-checkpoints",
        ),
    ] = True
    hold_after_seconds: Annotated[
        _Seconds | None, Parameter(help="With `--jobs`: in place of `control.holdAfterSeconds`.")
    ] = None


_NO_JOBS = JobTrace()


def replay(
    *files: Annotated[Path, Parameter(allow_leading_hyphen=True)],
    policy: _Policy = "fit",
    seed: int = 42,
    plain_pods: Literal["routed", "stock"] = "routed",
    compare: bool = False,
    departures: bool = False,
    trace: JobTrace = _NO_JOBS,
    plot: Path | None = None,
    output: Annotated[Literal["text", "json"], Parameter(alias="-o")] = "text",
    config: ConfigFile = None,
) -> None:
    """Replay a workload: how full pods get an empty cluster, or how long teams' jobs wait.

    Parameters
    ----------
    files
        NODES.csv and PODS.csv, or the output of `kubectl get nodes,pods -A -o json`.
    policy
        One of ours, or a baseline: `fgd`, `best-fit`, or the stock scheduler's `least-allocated`.
    seed
        Decides the order of arrivals.
    plain_pods
        Who places the pods without GPUs: the policy (`routed`), or the stock scheduler.
    compare
        Run the baselines too, each with both kinds of `--plain-pods`. The default for a cluster.
        With `--jobs -o json`, add the run in which jobs don't report their checkpoints.
    departures
        The pods of PODS.csv come and go at its times, and wait for room. Shows their waits with
        consolidation and without, as if all had opted in.
    plot
        Write allocation against demand to this SVG file; with `--jobs`, allocation and waits.
    output
        The form of the result.
    """
    from gpuallot.files.config import read_config
    from gpuallot.files.text import InputError
    from gpuallot.model.text import printable
    from gpuallot.replay.reading import is_trace, read_scenario
    from gpuallot.replay.scenario import UnreplayableError

    if departures:
        others = trace, policy, seed, plain_pods, compare, plot
        if len(files) != 2 or others != (_NO_JOBS, "fit", 42, "routed", False, None):
            raise InputError("--departures takes NODES.csv and PODS.csv, and only -o or --config")
        _replay_departures(files[0], files[1], config=config, as_json=output == "json")
        return
    if trace != _NO_JOBS:
        if files or (policy, seed, plain_pods) != ("fit", 42, "routed"):
            raise InputError(
                "--jobs and its flags go with no FILES, --policy, --seed or --plain-pods"
            )
        _replay_jobs(trace, config=config, plot=plot, compare=compare, as_json=output == "json")
        return
    scenario = read_scenario(files, read_config(config))
    for remark in scenario.remarks:
        print(f"gpuallot: {printable(remark)}", file=sys.stderr)
    chosen = "best-fit" if policy == "bestfit" else policy, plain_pods == "routed"
    runs: list[tuple[str, bool]] = [chosen]
    if compare or not is_trace(files):
        policies = dict.fromkeys((chosen[0], *_COMPARED))
        plain = any(not job.request.cards for job in scenario.jobs)
        ways = (True, False) if plain else chosen[1:]
        runs = [(name, routed) for routed in ways for name in policies]
    try:
        results = _run(scenario, runs, seed)
        if plot:
            _draw(results, plot)
    except UnreplayableError as error:
        raise InputError(f"{printable(', '.join(map(str, files)))}: {error}") from None
    main = results[runs.index(chosen)]
    print(_json(main, results) if output == "json" else "\n".join(_lines(scenario, main, results)))


def _replay_departures(nodes: Path, pods: Path, *, config: Path | None, as_json: bool) -> None:
    import msgspec

    from gpuallot.files.config import read_config
    from gpuallot.replay.departures import simulation
    from gpuallot.replay.departures.figures import as_lines, figures_of
    from gpuallot.replay.departures.trace import read_pods
    from gpuallot.replay.traces import read_machines

    settings, trace = (
        simulation.Settings(read_config(config)),
        read_pods(pods, read_machines(nodes)),
    )
    for remark in trace.remarks:
        print(f"gpuallot: {remark}", file=sys.stderr)
    runs = {"no pod moves": settings._replace(opted_in_percent=0), "consolidation": settings}
    with _progress(len(runs)) as begin:
        figures = [
            figures_of(name, trace, simulation.replay(trace, each, begin(name)))
            for name, each in runs.items()
        ]
    if as_json:
        print(msgspec.json.encode({"runs": figures}).decode())
    else:
        print("\n".join(as_lines(trace, figures)))


def _replay_jobs(
    given: JobTrace, *, config: Path | None, plot: Path | None, compare: bool, as_json: bool
) -> None:
    from msgspec.structs import replace

    from gpuallot.files.config import read_config
    from gpuallot.files.text import InputError
    from gpuallot.model.text import printable
    from gpuallot.replay.jobs import report, simulation
    from gpuallot.replay.jobs.figures import figures_of
    from gpuallot.replay.jobs.plot import plot as draw
    from gpuallot.replay.jobs.trace import MAX_NODES, read_jobs, remarks

    if given.jobs is None or given.teams is None or given.nodes is None:
        raise InputError("a replay of jobs needs --jobs JOBS.csv, --teams TEAMS.csv and --nodes N")
    if not 1 <= given.nodes <= MAX_NODES:
        raise InputError(f"--nodes is {given.nodes}; give a number from 1 to {MAX_NODES}")
    control = read_config(config).control
    if given.hold_after_seconds is not None:
        control = replace(control, hold_after_seconds=given.hold_after_seconds)
    settings = simulation.Settings(control, given.checkpoint_seconds, given.report_checkpoints)
    trace = read_jobs(
        jobs=given.jobs, teams=given.teams, nodes=given.nodes, min_run_seconds=given.min_run_seconds
    )
    for remark in remarks(trace.left_out):
        print(f"gpuallot: {printable(remark)}", file=sys.stderr)
    ours = {"gpuallot": settings}
    if settings.report_checkpoints and settings.checkpoint_seconds and (compare or not as_json):
        ours[report.UNREPORTED] = settings._replace(report_checkpoints=False)
    results = {}
    with _progress(len(ours) + 2) as begin:
        for name, each in ours.items():
            results[name] = simulation.replay(trace, each, progress=begin(name))
        for name, strict in ("best-effort FIFO", False), ("strict FIFO", True):
            results[name] = simulation.baseline(trace, strict=strict, progress=begin(name))
    figures = [figures_of(name, trace, runs) for name, runs in results.items()]
    if as_json:
        print(report.as_json(trace, settings, results["gpuallot"], figures))
    else:
        print("\n".join(report.as_lines(trace, settings, figures)))
    if plot:
        _write(plot, draw(trace, results))


def _write(file: Path, picture: str) -> None:
    from gpuallot.files.text import InputError
    from gpuallot.model.text import printable

    try:
        file.write_text(picture, "utf-8")
    except OSError as error:
        raise InputError(f"{printable(str(file))}: {error.strerror}") from None


@contextmanager
def _progress(runs: int) -> Iterator[Callable[[str], Callable[[int, int], None]]]:
    """Gives a function that begins a run by name, which gives one to tell how far that is."""
    from rich.console import Console
    from rich.progress import Progress

    console, numbers = Console(stderr=True), iter(range(1, runs + 1))
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("")

        def advance(done: int, total: int) -> None:
            if done % 64 == 0:
                bar.update(task, completed=done, total=total)

        def begin(name: str) -> Callable[[int, int], None]:
            step = f"replaying {name} ({next(numbers)} of {runs})"
            bar.reset(task, description=step)
            if not console.is_terminal:
                print(f"gpuallot: {step}", file=sys.stderr)
            return advance

        yield begin


def _run(scenario: "Scenario", runs: Sequence[tuple[str, bool]], seed: int) -> list["Result"]:
    from gpuallot.replay import experiment

    with _progress(len(runs)) as begin:
        return [
            experiment.replay(scenario, policy, seed, routed=routed, progress=begin(policy))
            for policy, routed in runs
        ]


def _label(result: "Result") -> str:
    return result.policy + ("" if result.routed else ", plain pods by stock")


def _draw(results: Sequence["Result"], file: Path) -> None:
    from gpuallot.replay.plot import plot

    curves = {_label(result): result.curve for result in results}
    _write(file, plot(curves, [_label(result) for result in results if not result.routed]))


def _json(main: "Result", results: Sequence["Result"]) -> str:
    import msgspec

    runs = [
        {
            "policy": result.policy,
            "plain_pods": "routed" if result.routed else "stock",
            "allocated_percent": result.allocated(),
            "curve": sorted(result.curve.items()),
        }
        for result in results
    ]
    arrivals = msgspec.to_builtins(main.arrivals)
    return json.dumps({"allocated_percent": main.allocated(), "arrivals": arrivals, "runs": runs})


def _lines(scenario: "Scenario", main: "Result", results: Sequence["Result"]) -> Iterator[str]:
    from gpuallot.model.text import counted

    size = f"{counted(len(scenario.machines), 'node')}, {counted(scenario.cards, 'card')}"
    yield f"{size}, {counted(len(main.arrivals), 'arrival')}. GPU allocated, by demand:"
    yield f"{'policy':16}{'plain pods':12}{'at 100%':>8}{'at 130%':>9}{'cards':>9}{'dropped':>9}"
    for result in results:
        cards = result.allocated() * scenario.cards / 100
        yield (
            f"{result.policy:16}{'routed' if result.routed else 'stock':12}"
            f"{result.allocated(100):7.2f}%{result.allocated():8.2f}%{cards:9.1f}"
            f"{sum(arrival.node is None for arrival in result.arrivals):9}"
        )
    for result in results:
        if result.routed != main.routed or result is main:
            continue
        cards = (main.allocated() - result.allocated()) * scenario.cards / 100
        more = f"{abs(cards):.1f} {'more' if cards >= 0 else 'fewer'}"
        yield f"{main.policy} allocates {more} cards than {result.policy}."
    if scenario.cards < _FEW_CARDS:
        yield (
            "With so few cards, the order of arrivals matters more than the policy: "
            "try other seeds."
        )
