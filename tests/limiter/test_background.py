"""That background shares yield, and use idle time. `bench/background.py` measures how well."""

import signal
import time
from contextlib import contextmanager

import pytest

from gpuallot.sandbox.bare import ARRIVAL_SECONDS, kernel_rates, start_try, together
from limiter.stopping import stop

pytestmark = pytest.mark.usefixtures("ahead_of_other_work")


def busy(seconds):
    return f"0 {seconds} 4000000 0"


def rates(*entrants):
    steps = ((env, f"busy {words}") for env, words in entrants)
    return [kernel_rates(said)[0] for said in together(*steps, after_seconds=ARRIVAL_SECONDS)]


def percents(*containers):
    """A capped share begins with a tenth of a second of the card in hand, which adds 3 points."""
    return [rate * 0.4 for rate in rates(*((env, busy(3)) for env in containers))]


@contextmanager
def running(env, steps):
    with start_try(env, f"info {steps}") as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


def test_it_gets_only_what_the_other_shares_leave(container):
    """Each pair has a card of its own."""
    fronts = [{}, {"compute": 100}, {"compute": 20, "burst": 100}]
    pairs = [
        (container(cards=(card,), **front), container(cards=(card,), background=True))
        for card, front in enumerate(fronts)
    ]
    assert percents(*(env for pair in pairs for env in pair)) == pytest.approx([100, 0] * 3, abs=10)


def test_it_waits_at_first_for_its_neighbours_to_notice_it(container):
    began = time.monotonic()
    with start_try(container(background=True), "busy 0 0.001 4000000 0") as behind:
        assert kernel_rates(behind.communicate()[0])
    assert time.monotonic() - began > 0.25


def test_it_runs_while_a_capped_neighbour_is_held(container):
    capped, behind = percents(container(compute=30), container(background=True))
    assert (capped, behind) == (pytest.approx(33, abs=10), pytest.approx(55, abs=20))


def test_several_share_idle_time_whatever_their_kernels(container):
    lengths = 200_000, 2_000_000, 20_000_000
    found = rates(*((container(background=True), f"0 2 {ns} 0") for ns in lengths))
    parts = [rate * ns / 1e7 for rate, ns in zip(found, lengths, strict=True)]
    assert parts == pytest.approx([33] * 3, abs=15)


def test_its_cap_holds_on_an_idle_card(container):
    assert percents(container(background=True, burst=30)) == pytest.approx([33], abs=10)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_neighbour_that_no_longer_runs_doesnt_block_it(bare, container, how):
    behind = container(background=True)
    with (
        running(behind, "wait"),
        running(container(), f"busy 0 0.1 4000000 1 busy {busy(60)}") as neighbour,
    ):
        neighbour.stdout.readline()
        if how == signal.SIGKILL:
            neighbour.kill()
        else:
            stop(neighbour, bare)
        # A stopped process's last word counts for a second.
        seconds = 0.3 if how == signal.SIGKILL else 2
        (rate,) = rates((behind, busy(seconds)))
    assert rate * 0.4 > 25


def test_it_isnt_starved_altogether(container):
    with running(container(compute=100), f"busy 0 0.1 4000000 1 busy {busy(60)}") as neighbour:
        neighbour.stdout.readline()
        with start_try(container(background=True), "busy 0 0.001 4000000 0") as behind:
            (rate,) = kernel_rates(behind.communicate(timeout=30)[0])
    assert 0 < rate < 1


@pytest.mark.parametrize(
    ("streams", "nanoseconds"), [(1, 1_000_000), (8, 1_000_000), (2, 5 * 10**6)]
)
def test_one_batch_is_queued_over_all_of_its_streams(container, work, streams, nanoseconds):
    most = int(work(container(background=True), "ahead_on_streams", streams, nanoseconds).stdout)
    assert 1 <= most <= max(1, 4_000_000 // nanoseconds)


def test_work_that_waits_for_a_later_launch_doesnt_hang_it(container, work):
    assert not work(container(background=True), "behind_endless_work", 1).stderr


def test_a_capture_is_never_disturbed(container, work):
    assert not work(container(background=True), "captures_while_busy").stderr
