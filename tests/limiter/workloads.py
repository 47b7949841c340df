"""CUDA programs that keep cards busy, written with NVIDIA's own bindings."""

import ctypes
import sys
import threading
import time

from bindings import GLOBAL, captured, green_stream, kernel, launch, ok, start
from cuda.bindings import driver as cu

# Ways to keep a card busy. Each gives a function that launches one kernel.


def plain(function, work):
    return lambda: launch(function, work)


def extended(function, work):
    config = cu.CUlaunchConfig()
    config.hStream = ok(cu.cuStreamCreate(1))
    return lambda: ok(cu.cuLaunchKernelEx(config, function, ((work,), (ctypes.c_uint64,)), 0))


def cooperative(function, work):
    parameters = (work,), (ctypes.c_uint64,)
    return lambda: ok(cu.cuLaunchCooperativeKernel(function, 1, 1, 1, 1, 1, 1, 0, 0, parameters))


def graph(function, work):
    made, _ = captured(lambda stream: [launch(function, work // 4, stream) for _ in range(4)])
    return lambda: ok(cu.cuGraphLaunch(made, 0))


def passing_streams(function, work):
    def once():
        launch(function, work, stream := ok(cu.cuStreamCreate(1)))
        ok(cu.cuStreamDestroy(stream))
        time.sleep(work / 1e9 / 2)

    return once


def in_a_green_context(function, work):
    _, stream = green_stream()
    return lambda: launch(function, work, stream)


def beside_a_capture(function, work):
    stream = ok(cu.cuStreamCreate(1))
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    ok(cu.cuStreamBeginCapture(ok(cu.cuStreamCreate(1)), relaxed))
    return lambda: launch(function, work, stream)


def percent_used(way):
    """A throttled program has only a few in flight, so launches stand for use."""
    start()
    once, count, began = globals()[way](kernel(), 4_000_000), 0, time.monotonic()
    while time.monotonic() - began < 1.5:
        once()
        count += 1
    print(count * 0.4 / (time.monotonic() - began))


def when_kernels_grow():
    """Batches are at their largest, and each then outlasts a waiting launch's patience."""
    start()
    function = kernel()
    for _ in range(2000):
        launch(function, 1000)
    count, began = 0, time.monotonic()
    while time.monotonic() - began < 5:
        launch(function, 40_000_000)
        count += 1
    print(count)


def captures_while_busy():
    """The watcher is at work throughout, and no capture may notice."""
    start()
    function, stream = kernel(), ok(cu.cuStreamCreate(0))
    for _ in range(60):
        for each in (0, stream):
            launch(function, 3_000_000, each)
        ok(cu.cuStreamBeginCapture(stream, GLOBAL))
        for _ in range(100):
            launch(function, 1000, stream)
        time.sleep(0.003)
        recorded = ok(cu.cuStreamEndCapture(stream))
        assert ok(cu.cuGraphGetNodes(recorded))[1] == 100


def behind_endless_work(launches):
    """As behind a kernel that waits for the program: its later launches must get through."""
    start()
    function = kernel()
    launch(function, 10**12)
    done = threading.Thread(
        target=lambda: (start(), [launch(function, 1000) for _ in range(int(launches))]),
        daemon=True,
    )
    done.start()
    done.join(30)
    assert not done.is_alive()


def now_and_then(nanoseconds, pause_seconds):
    """Until it is killed."""
    start()
    function = kernel()
    print(flush=True)
    while True:
        launch(function, int(nanoseconds))
        ok(cu.cuCtxSynchronize())
        time.sleep(float(pause_seconds))


def ahead_by_choice(nanoseconds, setup_seconds):
    """It has waited for the card before. Now it queues many kernels, and would go on."""
    start()
    function, event = kernel(), ok(cu.cuEventCreate(0))
    time.sleep(float(setup_seconds))
    launch(function, 1000)
    ok(cu.cuCtxSynchronize())
    for number in range(200):
        launch(function, int(nanoseconds))
        if number == 100:
            ok(cu.cuEventRecord(event, 0))
    print(cu.cuEventQuery(event)[0].name)


def ahead_of_the_card():
    """Prints the seconds of work that are queued after a second of launching."""
    start()
    function, began = kernel(), time.monotonic()
    while time.monotonic() - began < 1:
        launch(function, 20_000_000)
    began = time.monotonic()
    ok(cu.cuCtxSynchronize())
    print(time.monotonic() - began)


def ahead_on_streams(streams, nanoseconds):
    """Prints the most kernels that were ever unfinished, over all of its streams."""
    start()
    function, unfinished, most = kernel(), [], 0
    made = [ok(cu.cuStreamCreate(1)) for _ in range(int(streams))]
    for number in range(200):
        stream, event = made[number % len(made)], ok(cu.cuEventCreate(0))
        launch(function, int(nanoseconds), stream)
        ok(cu.cuEventRecord(event, stream))
        unfinished = [each for each in (*unfinished, event) if cu.cuEventQuery(each)[0]]
        most = max(most, len(unfinished))
    print(most)


def ranks(own, count, steps, kernels, nanoseconds, wait_every="0"):
    """Some ranks of a collective, such as 0,1, each on the card of its number, in one thread.

    A step is some kernels and a meeting. Prints the percent of the time that went into kernels.
    """
    indices = [int(index) for index in own.split(",")]
    contexts, steps, work = [], int(steps), int(nanoseconds)
    for index in indices:
        start(index)
        contexts.append((index, ok(cu.cuCtxGetCurrent()), kernel(), kernel(name=b"meet")))

    def step(kernels):
        for index, context, function, meeting in contexts:
            ok(cu.cuCtxSetCurrent(context))
            for _ in range(kernels):
                launch(function, work)
            parameters = (work, index, int(count)), (ctypes.c_uint64,) * 3
            ok(cu.cuLaunchKernel(meeting, 1, 1, 1, 1, 1, 1, 0, 0, parameters, 0))

    # Waiting for a slow starter on the card would be charged.
    print(flush=True)
    sys.stdin.readline()
    began = time.monotonic()
    for number in range(1, steps + 1):
        step(int(kernels))
        if number == steps or (int(wait_every) and number % int(wait_every) == 0):
            ok(cu.cuCtxSynchronize())
    print(steps * (int(kernels) + 1) * work / 1e7 / (time.monotonic() - began))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
