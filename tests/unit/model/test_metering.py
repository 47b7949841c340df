"""A pod's card time adds up, and what wasn't read is neither busy nor idle."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from builders import container, typed_node, typed_pod, uuid
from gpuallot.agent.usage.meter import sights_of
from gpuallot.agent.usage.sampler import UsageSnapshot
from gpuallot.cri import RunningContainer
from gpuallot.model.cards import Sharing
from gpuallot.model.grant import Grant, GrantedCard
from gpuallot.model.ledger import Holding
from gpuallot.model.metering import CardSight, LimiterCount, PodCount, identity_of
from gpuallot.model.report_pace import Pace
from gpuallot.model.stake import Source, stake_of
from gpuallot.model.tally import COMPUTE_BINS, REPORT_SECONDS
from gpuallot.model.team_sums import TeamSums
from gpuallot.model.use import Totals, Use

NODE = typed_node(16000, 16000).spec
MODEL = NODE.cards[0].model
START = 1_000_000.0
QUARTER = GrantedCard(uuid(0), 4000, 10)
WHOLE = GrantedCard(uuid(0), 16000, 100, whole=True)


def counting(*parts, node=NODE, pod=None, pods=1, borrowers=None, name="a", **containers):
    pod = pod or typed_pod(name)
    grant = Grant(1, containers or {"main": parts or (QUARTER,)}, borrowers or {})
    stake = stake_of([Source(Holding.of(grant, pod.stages()), grant, pods)], pod.stages(), node)
    return PodCount(replace(identity_of(pod, START), uid=name), stake, START)


def sight(compute=0, mib=1000, **flags):
    return {uuid(0): CardSight({"a": {"main": Use(mib, compute)}}, **flags)}


def read(count, sights, times=1, running=True):
    for _ in range(times):
        count.read(sights, "a", now=count.counted_at + 3, span=3, running=running)
    return count.tally()


def idle_for(readings):
    count = counting()
    read(count, sight(), readings + 1)
    return count


@pytest.mark.parametrize(
    ("count", "cards"),
    [
        (counting(), 0.25),
        (counting(GrantedCard(uuid(0), 1600, 60)), 0.6),
        (counting(WHOLE, replace(WHOLE, uuid=uuid(1))), 2),
        (counting(WHOLE, pods=4), 0.25),
        (counting(WHOLE, node=replace(NODE, sharing=(Sharing("nvidia.com/gpu", 5, "mps"),))), 0.2),
        (counting(WHOLE, borrowers={"helper": ("main",)}), 1),
        (
            counting(
                pod=typed_pod("a", initContainers=[container("first")]),
                first=(WHOLE,),
                main=(WHOLE,),
            ),
            1,
        ),
    ],
)
def test_a_pod_is_charged_its_part_of_each_card_once(count, cards):
    count.skip_to(START + 100)
    assert count.tally().seconds[MODEL].granted == pytest.approx(100 * cards)
    assert sum(count.stake.steady.values()) == cards * 1_000_000


def test_a_mig_instance_is_its_part_of_the_gpu_and_is_idle_only_with_no_process():
    mig = {"parent": uuid(9), "profile": "1g.5gb", "gpuInstance": 1}
    gpu = {"uuid": uuid(9), "model": "A100", "memoryMiB": 40000}
    card = {"memoryMiB": 4864, "model": "A100 MIG 1g.5gb", "mig": mig}
    count = counting(replace(WHOLE, memory_mib=4864), node=typed_node(card, partitioned=[gpu]).spec)
    tally = read(count, sight(sampled=False), 7)
    assert msgspec.structs.astuple(tally.seconds["A100"]) == (3, 0, 3)
    assert tally.idle_seconds is None
    assert read(count, {uuid(0): CardSight({}, sampled=False)}, 5).idle_seconds == 12


def test_a_pod_that_ends_before_any_reading_is_counted():
    tally = counting(WHOLE).end(START + 2)
    assert (tally.ended, tally.counted_at, tally.seconds[MODEL].granted) == (True, START + 2, 2)


def test_busy_time_peak_and_histogram_follow_the_readings():
    count = counting()
    read(count, sight(40, mib=3000), 6)
    tally = read(count, sight(0, mib=500), 3)
    assert msgspec.structs.astuple(tally.seconds[MODEL]) == (6.75, 7.2, 0)
    own = tally.containers["main"]
    assert (own.peak_mib, own.granted_mib, own.card_mib) == (3000, 4000, 16000)
    assert {b: s for b, s in zip(COMPUTE_BINS, own.compute_seconds, strict=False) if s} == {
        0: 9,
        40: 18,
    }


def test_a_borrowers_use_counts_towards_its_lender():
    count = counting(borrowers={"helper": ("main",)})
    uses = {"main": Use(1000, 10), "helper": Use(500, 5)}
    tally = read(count, {uuid(0): CardSight({"a": uses})})
    assert {name: own.peak_mib for name, own in tally.containers.items()} == {"main": 1500}


@pytest.mark.parametrize("missing", [{}, sight(sampled=False), sight(traced=False)])
def test_missing_readings_are_not_idle_and_a_long_gap_starts_the_count_again(missing):
    count = idle_for(10)
    tally = read(count, missing, 4)
    assert (tally.idle_seconds, tally.seconds[MODEL].unmeasured) == (None, 3)
    assert read(count, sight()).idle_seconds == 33
    read(count, missing, 50)
    assert read(count, sight(), 4).idle_seconds == 12


@pytest.mark.parametrize(
    "sign",
    [
        lambda count: read(count, sight(1)),
        lambda count: read(count, sight(mib=1002)),
        lambda count: read(count, sight(), running=False),
        lambda count: count.hear("main", LimiterCount(launches=1)),
        lambda count: count.hear("main", LimiterCount(throttled_seconds=0.5)),
    ],
)
def test_any_sign_of_work_ends_idleness(sign):
    count = idle_for(10)
    assert count.idle_seconds == 30
    sign(count)
    assert count.idle_seconds == 0


def test_a_count_that_was_stored_goes_on_and_the_time_away_is_only_granted():
    count = msgspec.json.decode(msgspec.json.encode(idle_for(10)), type=PodCount)
    count.read(sight(), "a", now=START + 33 + 43, span=3, running=True)
    assert msgspec.structs.astuple(count.tally().seconds[MODEL]) == (19, 0, 10)
    assert count.idle_seconds == 33


def test_a_reader_extends_idle_time_only_while_the_report_is_fresh():
    tally = idle_for(10).tally()
    assert tally.idle_at(tally.counted_at + 10) == 40
    assert tally.idle_at(tally.counted_at + 2 * REPORT_SECONDS) is None


def test_what_a_tenant_writes_cannot_spoil_the_report():
    labels = {f"key-{n}": "v" * 60 for n in range(5000)} | {"gpuallot.io/queue": "q" * 63}
    pod = typed_pod("a")
    count = counting(pod=replace(pod, metadata=replace(pod.metadata, labels=labels)))
    count.hear("main", LimiterCount(*[2**64 - 1] * 5))
    tally = count.tally()
    own = tally.containers["main"]
    assert len(msgspec.json.encode(tally)) < 4000
    assert "gpuallot.io/queue" in tally.labels
    assert (own.peak_mib, own.refusals, own.wanted_mib) == (4000, 2**31 - 1, 2**31 - 1)


@given(
    st.lists(
        st.tuples(
            st.floats(-20, 200),
            st.none() | st.tuples(st.integers(0, 100), st.integers(0, 100)),
            st.booleans(),
        ),
        max_size=20,
    )
)
def test_figures_only_grow_and_a_card_is_never_busier_than_its_time(rounds):
    counts, teams = {name: counting(name=name) for name in "ab"}, TeamSums()
    running = {name: RunningContainer(name, {"io.kubernetes.pod.uid": name}) for name in counts}
    for count in counts.values():
        teams.start(count)
    now = latest = START
    for step, computes, sampled in rounds:
        now += step
        latest, snapshot = max(latest, now), UsageSnapshot(3, {}, {})
        if computes:
            uses = {name: Use(100, each) for name, each in zip(counts, computes, strict=True)}
            unsampled = frozenset(() if sampled else [uuid(0)])
            totals = {uuid(0): Totals(200, 0)}
            snapshot = UsageSnapshot(3, {uuid(0): uses}, running, totals, unsampled=unsampled)
        for name, count in counts.items():
            before = {model: msgspec.structs.astuple(s) for model, s in count.seconds.items()}
            count.read(sights_of(snapshot), name, now=now, span=3, running=True)
            for model, figures in before.items():
                after = msgspec.structs.astuple(count.seconds[model])
                assert all(a >= b for a, b in zip(after, figures, strict=True))
        teams.totals(counts.values())
    for count in counts.values():
        count.end(now)
        teams.end(count)
    totals = teams.totals([]).values()
    assert sum(each.granted for each in totals) == pytest.approx((latest - START) / 2)
    assert sum(each.busy for each in totals) <= latest - START + 1e-6


def writes(count, readings):
    """The seconds from the pod's start at which a report is written."""
    pace, times = Pace(15), []
    for sights in readings:
        tally = read(count, sights)
        if pace.is_due([count], (), count.counted_at):
            pace.wrote([tally], count.counted_at, haste=1)
            times.append(count.counted_at - START)
    return times


def test_a_steady_pod_is_reported_ever_more_rarely():
    times = writes(counting(), [sight(50)] * 400)
    assert times[:3] == [3, 18, 33]
    assert times[-1] - times[-2] == REPORT_SECONDS


def test_a_pod_that_wakes_is_reported_at_once_and_one_that_keeps_pausing_once_a_period():
    pausing = ([sight(50)] + [sight()] * 3) * 100
    times = writes(counting(), [*pausing, *[sight()] * 40, sight(50)])
    assert sum(600 < at <= 1200 for at in times) <= 600 / 15 + 1
    assert times[-1] == 3 * 441


def test_a_pods_end_is_news_once():
    pace, ended = Pace(15), [counting().end(START + 5)]
    assert pace.is_due([], ended, START + 5)
    pace.wrote(ended, START + 5, haste=1)
    assert not pace.is_due([], ended, START + 1000)


def test_a_pod_is_not_reported_while_it_starts():
    assert [Pace(15).is_due([counting()], (), START + age) for age in (1, 3)] == [False, True]
