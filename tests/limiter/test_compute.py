"""That each kind of work is throttled at all. `bench/limiter.py` measures how exactly."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from gpuallot.sandbox.bare import race, start_try
from limiter.collective import WORKLOADS, useful_percent
from limiter.stopping import stop

pytestmark = pytest.mark.usefixtures("ahead_of_other_work")

# Wide enough for a busy machine, and far from what any of these would read with no limit.
ROUGHLY = 10
WAYS = (
    *("plain", "extended", "cooperative", "graph"),
    *("passing_streams", "beside_a_capture", "in_a_green_context"),
)


def percents(*containers):
    rates = race(*((env, "0 2 4000000 0") for env in containers))
    return pytest.approx([each[0] * 0.4 for each in rates], abs=ROUGHLY)


@pytest.mark.parametrize("per_thread", ["0", "1"], ids=["legacy", "per-thread"])
def test_every_kind_of_launch_is_throttled(container, work, per_thread):
    def used(index):
        env = container(compute=25, cards=(index % 4,))
        env["CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM"] = per_thread
        return float(work(env, "percent_used", WAYS[index]).stdout)

    with ThreadPoolExecutor(len(WAYS)) as pool:
        results = dict(zip(WAYS, pool.map(used, range(len(WAYS))), strict=True))
    assert results == pytest.approx(dict.fromkeys(WAYS, 25), abs=ROUGHLY)


def test_a_cap_is_the_containers_and_not_each_process(container):
    env = container(compute=40)
    assert sum(percents(env, env).expected) == pytest.approx(40, abs=ROUGHLY)


def test_a_burst_takes_idle_time_up_to_its_ceiling(container):
    limited = container(compute=20, burst=60, cards=(1,))
    assert percents(container(compute=20, burst=100), limited) == [100, 60]


@pytest.mark.parametrize(("compute", "burst"), [(75, 0), (75, 100)])
def test_a_burst_falls_back_to_its_share_under_contention(container, compute, burst):
    rival = container(compute=compute, burst=burst)
    assert percents(container(compute=25, burst=100), rival) == [25, 75]


def test_a_burst_leaves_a_small_neighbour_its_share_and_takes_the_rest(container):
    assert percents(container(compute=20, burst=100), container(compute=20)) == [80, 20]


def test_a_neighbour_with_no_cap_doesnt_make_a_container_pay_for_its_time(container):
    with start_try(container(), "info busy 0 60 4000000 8") as neighbour:
        neighbour.stdout.readline()
        try:
            assert percents(container(compute=40)) == [40]
        finally:
            neighbour.kill()


def test_caps_hold_when_every_programs_kernels_grow_at_once(container):
    """Each has priced its launches at a small part of what they now take."""
    steps = "0 2 15000 0 busy 0 2 1500000 1"
    (_, rate), _ = race(*((container(compute=cap), steps) for cap in (20, 50)))
    assert rate * 0.15 == pytest.approx(20, abs=ROUGHLY)


def test_a_stopped_neighbour_soon_counts_for_nothing(bare, container):
    with start_try(container(compute=70), "info busy 0 60 4000000 0") as neighbour:
        neighbour.stdout.readline()
        try:
            assert percents(container(compute=30, burst=100)) == [30]
            stop(neighbour, bare)
            assert percents(container(compute=30, burst=100)).expected[0] > 50
        finally:
            neighbour.kill()


def test_a_long_queue_doesnt_buy_a_longer_one(container, work):
    assert int(work(container(compute=30), "when_kernels_grow").stdout) <= 2 * 64 + 8


def test_a_capture_is_never_disturbed(container, work):
    assert not work(container(compute=90), "captures_while_busy").stderr


@pytest.mark.parametrize(("compute", "launches"), [(30, 10), (0, 1000)])
def test_work_that_never_ends_doesnt_hang_later_launches(container, work, compute, launches):
    assert not work(container(compute=compute), "behind_endless_work", launches).stderr


@pytest.mark.parametrize(("compute", "burst"), [(80, 0), (80, 100), (100, 0)])
def test_shares_with_no_reservation_get_what_a_busy_one_leaves(container, compute, burst):
    rest = (100 - compute) / 2
    reserved = container(compute=compute, burst=burst)
    assert percents(reserved, container(), container()) == [compute, rest, rest]


def test_they_get_the_whole_card_while_the_reservation_is_idle(container):
    with start_try(container(compute=80), "info wait") as idle:
        idle.stdout.readline()
        assert percents(container(), container()) == [50, 50]


@contextmanager
def now_and_then(env, nanoseconds, pause_seconds):
    command = [sys.executable, WORKLOADS, "now_and_then", str(nanoseconds), str(pause_seconds)]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield
        finally:
            process.kill()


def test_a_reservation_that_is_seldom_busy_doesnt_keep_the_card_idle(container):
    with now_and_then(container(compute=80), 1_000_000, 0.015):
        assert percents(container()).expected[0] > 55


def test_a_pause_doesnt_cancel_a_debt_to_a_reservation(container):
    with now_and_then(container(), 50_000_000, 0.15), now_and_then(container(), 50_000_000, 0.15):
        assert percents(container(compute=90)) == [90]


def test_a_program_that_bounds_its_own_queue_never_waits_for_an_idle_reservation(container, work):
    with start_try(container(compute=10), "info wait") as idle:
        idle.stdout.readline()
        assert work(container(), "ahead_by_choice", 10**8, 1.5).stdout == "CUDA_ERROR_NOT_READY\n"


def test_nor_does_it_run_ahead_of_one_that_is_busy_already(container, work):
    with now_and_then(container(compute=30), 1_000_000, 0):
        assert work(container(), "ahead_by_choice", 5_000_000, 0).stdout == "CUDA_SUCCESS\n"


def test_no_long_queue_awaits_a_reservation_that_comes_later(container, work):
    """The driver alone would take twenty seconds of these kernels."""
    assert float(work(container(), "ahead_of_the_card").stdout) < 2


@pytest.mark.parametrize("processes", [["0", "1"], ["0,1"]], ids=["a process each", "one thread"])
def test_the_ranks_of_a_collective_get_their_cap(container, processes):
    env = container(compute=30, cards=(0, 1))
    assert useful_percent(env, processes, 225, 3, 1_000_000) == pytest.approx(30, abs=ROUGHLY + 5)


def test_cards_that_dont_wait_for_each_other_each_keep_their_cap(container):
    env = container(compute=30, cards=(0, 1))
    (long,), (short,) = race((env, "0 4 40000000 0"), (env, "1 4 400000 0"))
    assert [long * 4, short * 0.04] == pytest.approx([30, 30], abs=ROUGHLY)


def test_a_reservation_holds_beside_the_waiting_ranks_of_a_share_with_none(container):
    with ThreadPoolExecutor() as pool:
        job = pool.submit(useful_percent, container(cards=(0, 1)), ["0", "1"], 250, 3, 1_000_000)
        reserved = [(container(compute=70, cards=(index,)), "0 3 4000000 0") for index in (0, 1)]
        rates = [rate * 0.4 for (rate,) in race(*reserved)]
        assert rates == pytest.approx([70, 70], abs=ROUGHLY)
        assert job.result() > 10
