"""Checks that caps hold and background shares yield, and of what the limiter costs a call."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from statistics import median
from typing import Final, NamedTuple

from gpuallot.sandbox.bare import ARRIVAL_SECONDS, kernel_rates, request_milliseconds
from gpuallot.selftest import FailedError
from gpuallot.selftest.rig import Rig, tried, trying

_KERNEL_MILLISECONDS: Final = 10
# Launches between waits. Without any, a program that nothing holds would queue many seconds' work.
_QUEUED: Final = 25
_TRIAL_STEPS: Final = 10**6
_ATTEMPTS: Final = 3
# A foreground share's requests, each of this many kernels and after a pause.
_REQUEST_KERNELS: Final = 10
_PAUSE_MILLISECONDS: Final = 200
# A background share starts 20 ms into each pause, so it can't have more than 90%.
_LEAST_IDLE_PERCENT: Final = 60
_TIMED_CALLS: Final = 5000
_TIMED_ROUNDS: Final = 5
# Far beyond what the limiter should add, so that only a fault gets there, and no noise.
_MOST_ADDED_NS: Final = 2000


class _Pace(NamedTuple):
    seconds: int
    # In points of the card's time.
    slack: int


# A real card loses a few points to switching between processes. A simulated card's figures depend
# on how soon this machine runs the programs that feed it.
_REAL: Final = _Pace(seconds=10, slack=5)
_SIMULATED: Final = _Pace(seconds=2, slack=10)


def busy_step(rig: Rig, seconds: float, length: int = 1) -> str:
    """cuda-try's words for keeping the card busy with kernels of `length` times the usual work."""
    return f"busy 0 {seconds} {length * _usual_work(rig)} {_QUEUED // length}"


def _usual_work(rig: Rig) -> int:
    if rig.steps_a_millisecond is None:
        # The first spell wakes the card's clocks.
        spell = f"busy 0 0.3 {_TRIAL_STEPS} {_QUEUED}"
        rate = _rates(rig.bare, spell, spell)[-1]
        rig.steps_a_millisecond = max(1, round(rate * _TRIAL_STEPS / 1000))
    return _KERNEL_MILLISECONDS * rig.steps_a_millisecond


def kernel_spins(rig: Rig) -> str:
    """Check that the test's kernel takes time in proportion to its work.

    A kernel that the compiler had emptied would have the other checks time launches alone.
    """

    def measure() -> str:
        _, once, twice = _rates(rig.bare, *(busy_step(rig, 0.4, n) for n in (1, 1, 2)))
        said = f"twice the work takes {once / twice:.2f} times as long"
        if not 1.7 < once / twice < 2.3:
            raise FailedError(f"{said}, so the figures of compute mean nothing")
        return said

    return _patiently(measure)


def caps_hold(caps: Sequence[int], rig: Rig) -> str:
    """Check that containers with these caps, all on one card, get their parts of it.

    Each container is always busy, and its part is its kernels' rate over the whole card's.

    A cap of 0 is a share of memory alone, which may have whatever the others leave.
    """
    pace = _SIMULATED if rig.simulated else _REAL

    def measure() -> str:
        spell = busy_step(rig, pace.seconds / 10)
        whole = max(_rates(rig.bare, spell, spell))
        outputs = _together([(rig.share(cap), busy_step(rig, pace.seconds)) for cap in caps])
        parts = [100 * kernel_rates(output)[0] / whole for output in outputs]
        said = f"{', '.join(f'{part:.1f}%' for part in parts)} of the card over {pace.seconds} s"
        if any(cap and abs(part - cap) > pace.slack for part, cap in zip(parts, caps, strict=True)):
            raise FailedError(f"{said}, which is more than {pace.slack} points off")
        return said

    return _patiently(measure)


def background_yields(rig: Rig) -> str:
    """Check that a busy background share delays a neighbour by one kernel, and fills its pauses."""
    pace = _SIMULATED if rig.simulated else _REAL

    def serve(times: int) -> str:
        return f"serve {times} {_PAUSE_MILLISECONDS} {_REQUEST_KERNELS} {_usual_work(rig)} 0"

    def measure() -> str:
        alone = min(request_milliseconds("\n".join(tried(rig.share(), serve(2)))))
        times = int(1000 * pace.seconds / (_PAUSE_MILLISECONDS + alone))
        served, filled = _together(
            [
                (rig.share(), serve(times)),
                (rig.share(background=True), busy_step(rig, pace.seconds)),
            ]
        )
        took, kernel = request_milliseconds(served), alone / _REQUEST_KERNELS
        delay, worst = median(took) - alone, max(took) - alone
        idle = max(1000 * pace.seconds - times * alone, 1)
        percent = 100 * kernel_rates(filled)[0] * pace.seconds * kernel / idle
        said = (
            f"its kernels of {kernel:.0f} ms add {delay:.1f} ms to a neighbour's {alone:.0f}, and "
            f"at most {worst:.1f}; it gets {percent:.0f}% of the idle time"
        )
        if delay > kernel + alone * pace.slack / 100:
            raise FailedError(f"{said}; it should add no more than one kernel")
        if percent < _LEAST_IDLE_PERCENT:
            raise FailedError(f"{said}, and should get {_LEAST_IDLE_PERCENT}%")
        return said

    return _patiently(measure)


def overhead_is_small(rig: Rig) -> str:
    """Check what the limiter adds to a launch and to an allocation.

    In one thread's CPU time, and the best of several rounds.
    """
    # One live block keeps the driver from mapping a page for each pair.
    steps = f"time-launches {_TIMED_CALLS} time-pairs plain {_TIMED_CALLS} 1 " * _TIMED_ROUNDS

    def best(env: Mapping[str, str]) -> list[float]:
        times = [float(line.removesuffix(" ns")) for line in tried(env, steps)]
        return [min(times[0::2]), min(times[1::2])]

    def measure() -> str:
        pairs = list(zip(best(rig.bare), best(rig.share(compute=50)), strict=True))
        said = ", ".join(
            f"{limited - bare:+.0f} ns on {bare:.0f} for {call}"
            for call, (bare, limited) in zip(("a launch", "a take and free"), pairs, strict=True)
        )
        if any(limited - bare > max(bare, _MOST_ADDED_NS) for bare, limited in pairs):
            raise FailedError(said)
        return said

    return _patiently(measure)


def _patiently(measure: Callable[[], str]) -> str:
    """Other work on this machine spoils a timing now and then. A fault spoils every one."""
    for attempt in range(1, _ATTEMPTS):
        try:
            return measure() + (f", at attempt {attempt}" if attempt > 1 else "")
        except FailedError:
            continue
    return f"{measure()}, at attempt {_ATTEMPTS}"


def _rates(env: Mapping[str, str], *steps: str) -> list[float]:
    return kernel_rates("\n".join(tried(env, " ".join(steps))))


def _together(entrants: Sequence[tuple[Mapping[str, str], str]]) -> list[str]:
    """Run each one's step, and give their output. All have their contexts before any begins."""
    with ExitStack() as stack:
        programs = [stack.enter_context(trying(env, f"info wait {step}")) for env, step in entrants]
        for program in programs:
            program.line()
        time.sleep(ARRIVAL_SECONDS)
        for program in programs:
            program.go_on()
        return [program.finish() for program in programs]
