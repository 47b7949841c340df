"""`gpuallot replay --jobs`. Its runs are checked against the files by code of the test's own."""

import json
import random
from collections import Counter
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuallot.files.text import InputError
from gpuallot.model.config import ControlConfig
from gpuallot.model.usage import CARD, Usage
from gpuallot.replay.jobs.cluster import TracedCluster
from gpuallot.replay.jobs.figures import DAY, busy_window
from gpuallot.replay.jobs.simulation import Settings, replay
from gpuallot.replay.jobs.trace import Trace, TracedJob, read_jobs
from gpuallot.sandbox import examples
from gpuallot.scheduling.line.order import Line
from gpuallot.scheduling.line.turns import EVICTION_SECONDS
from gpuallot.scheduling.line.types import Start, Waiting
from lining import World, queue

HEADER = "timestamp,duration,num_gpus,cluster"


@pytest.fixture
def files(tmp_path):
    def write(*jobs, header=HEADER, teams="vc,node num\na,1\nb,1"):
        (tmp_path / "jobs.csv").write_text("\n".join([header, *jobs]))
        (tmp_path / "teams.csv").write_text(teams)
        return {"jobs": tmp_path / "jobs.csv", "teams": tmp_path / "teams.csv"}

    return write


@pytest.fixture
def command(run):
    def result(given, nodes, *flags):
        flags = "--jobs", given["jobs"], "--teams", given["teams"], "--nodes", nodes, *flags
        status, output, errors = run("replay", *map(str, flags), "-o", "json")
        assert status == 0, errors
        return json.loads(output), errors

    return result


def spans(result):
    return {job["row"]: [(r["start"], r["end"]) for r in job["runs"]] for job in result["jobs"]}


def test_a_victim_runs_its_minimum_and_resumes_from_its_checkpoint(files, command):
    jobs = files("1100,50,4,b", "1000,5000,8,a", "3650,10,4,b", "1000,1,1,c", "1000,1,9,a")
    result, errors = command(jobs, 1)
    assert spans(result) == {
        0: [(600, 650)],
        1: [(0, 600), (650, 2650), (2660, 2660 + 5000 + 60 - 1800 + 60)],
        2: [(2650, 2660)],
    }
    assert result["jobs"][1]["runs"][0]["nodes"] == {"node0": 8}
    assert result["evictions"] == 2
    assert result["lost_percent"] == pytest.approx(100 * 8 * (660 + 260) / 40240)
    assert [each["row"] for each in result["left_out"]] == [3, 4]
    assert 'has no team "c"' in errors
    assert "more than the cluster's 8 cards" in errors


def test_the_victim_is_the_one_that_has_just_saved_only_if_jobs_say_so(files, command):
    jobs = files("0,9000,4,a", "1000,9000,4,a", "1810,10,4,b")
    for flags, victim in ((), 0), (("--no-report-checkpoints",), 1):
        result, _ = command(jobs, 1, *flags)
        assert [row for row, runs in spans(result).items() if runs[1:]] == [victim]


def test_quota_limit_and_priority_columns(files, command):
    given = files(
        *("0,1000,2,a,", "0,1000,2,a,-1", "10,100,2,a,5"),
        header=f"{HEADER},priority",
        teams="vc,node num,quota,limit\na,1,2.5,4\nb,3,,",
    )
    result, _ = command(given, 1)
    assert result["quotas"] == {"a": 2.5, "b": 6}
    assert spans(result) == {0: [(0, 1000)], 1: [(0, 10), (110, 1170)], 2: [(10, 110)]}


def test_the_example_prints_each_policy_and_draws_it(run, tmp_path):
    jobs, teams, plot = examples() / "jobs.csv", examples() / "teams.csv", tmp_path / "p.svg"
    flags = "--jobs", jobs, "--teams", teams, "--nodes", 4, "--plot", plot
    status, output, _ = run("replay", *map(str, flags))
    assert status == 0
    assert all(
        name in output for name in ("no reports", "best-effort FIFO", "strict FIFO", "vision")
    )
    assert len(ElementTree.parse(plot).findall("{*}polyline")) == 12


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--jobs", "j.csv"), "needs --jobs JOBS.csv, --teams TEAMS.csv and --nodes N"),
        (("--jobs", "j.csv", "--teams", "t.csv", "--nodes", "0"), "--nodes is 0"),
        (("pods.csv", "--jobs", "j.csv"), "no FILES"),
    ],
)
def test_bad_flags_name_the_cause(run, flags, said):
    status, _, errors = run("replay", *flags)
    assert (status, said in errors) == (2, True)


@pytest.mark.parametrize(
    "time", ["2017-10-09 07:01:00", "2017/10/9 7:01", "2017-10-09T09:01:00+02:00", "1507532460"]
)
def test_times_as_people_write_them(files, time):
    trace = read_jobs(**files(f'{time},"66,5",12,a'), nodes=2, min_run_seconds=0)
    assert (trace.epoch, trace.jobs) == (1507532460, [TracedJob(0, "a", 0, 66.5, 16)])


@pytest.mark.parametrize(
    ("job", "teams", "said"),
    [
        ("10/09/2017 07:01,1,1,a", "a,1", "jobs.csv:2: timestamp .* year first"),
        ("2017-13-01,1,1,a", "a,1", "jobs.csv:2: timestamp"),
        ('0,"1,234",1,a', "a,1", "jobs.csv:2: duration .* no mark between thousands"),
        ("43017.29,1,1,a", "a,1", "jobs.csv: .* a spreadsheet's days"),
        ("0,-5,1,a", "a,1", "jobs.csv:2: duration"),
        ("0,nan,1,a", "a,1", "jobs.csv:2: duration"),
        ("0,1,0.5,a", "a,1", "jobs.csv:2: num_gpus"),
        ("0,1,1,", "a,1", "jobs.csv:2: cluster is empty"),
        ("0,1,1,z", "a,1", 'no job is left to replay.*no team "z"'),
        ("0,1,1,a", "a,1\na,2", "teams.csv:3: .* twice"),
        ("0,1,1,a", "a,0", "teams.csv:2: node num is 0"),
        ("0,1,1,a", "a,1,4,2", "teams.csv:2: its limit .2. is under its quota"),
    ],
)
def test_bad_rows_name_the_place_and_the_cause(files, job, teams, said):
    given = files(job, teams=f"vc,node num,quota,limit\n{teams}")
    with pytest.raises(InputError, match=said):
        read_jobs(**given, nodes=1, min_run_seconds=0)


@pytest.mark.parametrize("seed", range(6))
def test_no_node_or_limit_is_overbooked_and_all_work_is_done(seed):
    chance = random.Random(seed)
    queues = [queue("a", 8, limit=16, minRunSeconds=300), queue("b", 12), queue("c", 4)]
    times = sorted(chance.randrange(40000) for _ in range(200))
    jobs = [
        TracedJob(row, chance.choice("abc"), time, chance.randrange(3000), cards, row % 7 // 6)
        for row, time in enumerate(times)
        for cards in [chance.choice([1, 1, 1, 2, 3, 4, 8, 16])]
    ]
    runs = replay(Trace(jobs, queues, 3), Settings(ControlConfig(hold_after_seconds=1000), 500))
    changes = []
    for job, own in zip(jobs, runs, strict=True):
        saved = sum((run.end - run.start) // 500 * 500 - 60 for run in own[:-1])
        assert own[0].start >= job.submitted
        assert saved + own[-1].end - own[-1].start == job.duration
        for run in own:
            each = dict.fromkeys(run.spot, job.cards // len(run.spot)) | {job.team: job.cards}
            changes += [(run.start, 1, each), (run.end, -1, each)]
    assert len(changes) > 2 * len(jobs)
    held = Counter()
    for _, sign, each in sorted(changes, key=lambda change: change[:2]):
        held.update({where: sign * cards for where, cards in each.items()})
        assert max(held[0], held[1], held[2]) <= 8
        assert held["a"] <= 16


@settings(max_examples=5, deadline=None)
@given(
    st.randoms(use_true_random=True),
    st.sampled_from([4, 8, 16]),
    st.sampled_from("ab"),
    st.sampled_from([None, 16]),
)
def test_a_large_job_starts_while_small_ones_keep_coming(chance, cards, team, limit):
    """Small jobs ask for twice what there is, and one of the first never ends."""
    queues = [queue("a", 0, limit=limit and limit + 1), queue("b")]
    small = [(chance.choice("ab"), 50 * n, chance.randrange(1, 4800), 1) for n in range(600)]
    jobs = [("b", 0, 10**8, 1), *small[:100], (team, 5000, 100, cards), *small[100:]]
    trace = Trace([TracedJob(row, *job) for row, job in enumerate(jobs)], queues, 3)
    held, starved = (
        replay(trace, Settings(ControlConfig(hold_after_seconds=hold)))[101][0].start
        for hold in (1000, 10**9)
    )
    # Its wait doubles until a period outlasts the longest job, and then lasts one more.
    assert held <= 5000 + 16000 < starved


@settings(max_examples=15, deadline=None)
@given(
    st.lists(
        st.tuples(st.sampled_from([1, 2, 3, 4, 8, 16]), st.sampled_from("abc"))
        | st.integers(0, 12),
        min_size=8,
        max_size=16,
    )
)
def test_the_replays_cluster_decides_as_controls_does(steps):
    """In one state, the same job starts next, for the same cause and at the same loss of work."""
    queues = [queue("a", 10), queue("b", 8, limit=16), queue("c", 4)]
    world = World(8, 8, 8, queues=queues, hold=10**6)
    for number, step in enumerate(steps):
        world.now += 100 + number
        if isinstance(step, int):
            world.end(f"j{step}")
        else:
            cards, team = step
            world.submit(f"j{number}", min(cards, 8), team, pods=max(1, cards // 8))
        while True:
            world.feed()
            line, traced = copy_of(world)
            theirs, ours = (
                first_start(line, traced, world),
                first_start(world.line, world.cluster(), world),
            )
            assert summary(theirs, world.now) == summary(ours, world.now)
            if ours is None:
                break
            world.carry_out(ours)


def copy_of(world):
    line, traced = Line(hold_after_seconds=10**6), TracedCluster(world.cache.queues, 3)
    for job in world.line:
        line.put(job)
    running = (job for team in "abc" for job in world.cluster().running(team))
    for job in sorted(running, key=lambda job: job.started):
        name = job.key.split("/")[1] if "/" in job.key else job.key
        traced.now = job.started
        spot = tuple(int(node.removeprefix("node")) for node in world.nodes_of(name))
        traced.start(Waiting(job.key, job.queue, 0, 0, None, Usage(job.usage.total)), spot)
    traced.now = world.now
    world.history = {team: traced.history(team) for team in "abc"}
    return line, traced


def first_start(line, cluster, world):
    return next((s for s in line.run(cluster, now=world.now) if isinstance(s, Start)), None)


def summary(start, now):
    victims = start.room.victims if start else ()
    lost = sum(
        each.usage.total // CARD * (now - each.started + EVICTION_SECONDS) for each in victims
    )
    return start and (start.job.key, start.cause, lost)


def test_the_figures_of_both_kinds_of_fifo(files, command):
    """The large job blocks the last one, or is passed over for it."""
    result, _ = command(files("0,3600,8,a", "0,3600,16,b", "0,7200,8,b"), 2)
    best_effort, strict = result["baselines"]
    assert (best_effort["wait"]["mean_hours"], strict["wait"]["mean_hours"]) == (2 / 3, 1)
    assert best_effort["large_wait"] == {"jobs": 1, "mean_hours": 2, "p99_hours": 2}
    assert strict["in_quota_wait"] == {"jobs": 1, "mean_hours": 0, "p99_hours": 0}
    assert result["busy"] == {"start": 0, "end": 7200}
    assert (best_effort["allocated_percent"], strict["allocated_percent"]) == (75, 75)


def test_the_busy_weeks_begin_on_a_monday(files):
    days = "03-04", "03-17", "03-18", "04-12", "04-12", "04-30"
    trace = read_jobs(**files(*(f"2026-{day},1,1,a" for day in days)), nodes=1, min_run_seconds=0)
    assert busy_window(trace) == (12 * DAY, 40 * DAY)
