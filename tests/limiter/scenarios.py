"""CUDA programs, written with NVIDIA's own bindings. Those that assert expect a 4096 MiB share."""

import ctypes
import os
import signal
import sys
import time

import pynvml
from bindings import (
    CONTEXT_MIB,
    MIB,
    ROUTES,
    captured,
    free_mib,
    green_stream,
    kernel,
    launch,
    linear,
    managed,
    ok,
    on_card,
    ordered,
    really_held_mib,
    refused,
    shaped,
    start,
    virtual,
)
from cuda.bindings import driver as cu


def every_route():
    start()
    assert ok(cu.cuDeviceTotalMem(0)) == ok(cu.cuMemGetInfo())[1] == 4096 * MIB
    for first in ROUTES:
        assert refused(first, 5000), first
        free = first(3000)
        assert free_mib() in range(4096 - CONTEXT_MIB - 3032, 4096 - CONTEXT_MIB - 2999), first
        for second in ROUTES:
            assert refused(second, 3000), (first, second)
            assert really_held_mib() <= 4096, (first, second)
        free()
        assert (free_mib(), really_held_mib()) == (4096 - CONTEXT_MIB, CONTEXT_MIB), first


def with_no_limiter():
    start()
    assert ok(cu.cuDeviceTotalMem(0)) == 16384 * MIB
    for route in ROUTES:
        free = route(5000)
        assert free_mib() in range(16384 - CONTEXT_MIB - 5032, 16384 - CONTEXT_MIB - 4999), route
        assert refused(linear, 12000)
        free()
    assert really_held_mib() == CONTEXT_MIB


def all_that_is_free_can_be_had():
    start()
    small = [ok(cu.cuMemAlloc(1000)) for _ in range(5000)]
    time.sleep(0.11)
    linear(free_mib())
    assert refused(linear, 2)
    assert really_held_mib() == 4096
    assert refused(lambda: ok(cu.cuMemAlloc(2**64 - 1)))
    for address in small:
        ok(cu.cuMemFree(address))
    linear(4)


def a_pool_that_keeps_memory():
    start()
    threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    default = ok(cu.cuDeviceGetDefaultMemPool(0))
    ok(cu.cuMemPoolSetAttribute(default, threshold, cu.cuuint64_t(2**64 - 1)))
    ordered(3000)()
    assert free_mib() < 800
    # What it keeps serves its next block, and is given up for another kind.
    ordered(3000)()
    linear(3000)
    assert really_held_mib() == CONTEXT_MIB + 3000


def a_free_that_nothing_has_waited_for():
    """The driver would grow the pool for another stream, though a wait would make room."""
    start()
    streams = [ok(cu.cuStreamCreate(1)) for _ in range(2)]
    for stream in streams * 3:
        address = ok(cu.cuMemAllocAsync(3000 * MIB, stream))
        assert really_held_mib() <= 4096
        ok(cu.cuMemFreeAsync(address, stream))
    linear(3000)
    assert really_held_mib() <= 4096


def a_graph_that_reuses_memory():
    start()

    def work(stream):
        for _ in range(3):
            ok(cu.cuMemFreeAsync(ok(cu.cuMemAllocAsync(3000 * MIB, stream)), stream))

    graph, _ = captured(work)
    for _ in range(3):
        ok(cu.cuGraphLaunch(graph, 0))
    assert really_held_mib() > 3000
    free = linear(3000)
    assert refused(lambda: ok(cu.cuGraphLaunch(graph, 0)))
    free()
    ok(cu.cuGraphLaunch(graph, 0))


def mappings_and_handles():
    start()
    address = int(ok(cu.cuMemAddressReserve(3000 * MIB, 0, 0, 0)))
    for offset in (0, 1000, 2000):
        handle = ok(cu.cuMemCreate(1000 * MIB, on_card(cu.CUmemAllocationProp()), 0))
        ok(cu.cuMemMap(address + offset * MIB, 1000 * MIB, 0, handle, 0))
        ok(cu.cuMemRelease(handle))
    kept = ok(cu.cuMemRetainAllocationHandle(address))
    ok(cu.cuMemUnmap(address, 3000 * MIB))
    assert free_mib() == 4096 - CONTEXT_MIB - 1000
    ok(cu.cuMemRelease(kept))
    assert free_mib() == 4096 - CONTEXT_MIB
    host = cu.CUmemAllocationProp()
    host.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_HOST_NUMA
    ok(cu.cuMemCreate(8000 * MIB, host, 0))


def two_cards_in_reverse():
    """Device 0 is card 1. Memory is charged where it lies, whichever context is current."""
    start(0)
    virtual(3000, device=1)
    linear(3500)
    assert (really_held_mib(0), really_held_mib(1)) == (3000, CONTEXT_MIB + 3500)
    start(1)
    assert free_mib() == 4096 - CONTEXT_MIB - 3000
    stream = ok(cu.cuStreamCreate(0))
    start(0)
    ok(cu.cuMemAllocAsync(700 * MIB, stream))
    assert refused(ordered, 700)


def contexts():
    start()
    second = ok(cu.cuCtxCreate(None, 0, 0))
    assert free_mib() == 4096 - 2 * CONTEXT_MIB
    linear(3400)
    assert refused(lambda: ok(cu.cuCtxCreate(None, 0, 0)))
    ok(cu.cuCtxDestroy(second))
    managed(3000)
    ok(cu.cuDevicePrimaryCtxReset(0))
    start()
    assert free_mib() == 4096 - CONTEXT_MIB


def green_contexts():
    """One is the process's only hold on the card, so it makes the primary context and ends it."""
    ok(cu.cuInit(0))
    for _ in range(2):
        green, stream = green_stream()
        address = ok(cu.cuMemAllocAsync(3000 * MIB, stream))
        assert refused(lambda stream=stream: ok(cu.cuMemAllocAsync(3000 * MIB, stream)))
        ok(cu.cuMemFreeAsync(address, stream))
        ok(cu.cuStreamSynchronize(stream))
        ok(cu.cuCtxSetCurrent(ok(cu.cuCtxFromGreenCtx(green))))
        assert free_mib() == 4096 - CONTEXT_MIB
        managed(3000)
        ok(cu.cuStreamDestroy(stream))
        ok(cu.cuGreenCtxDestroy(green))
        assert really_held_mib() == 0


def as_vllm_sizes_itself(nccl_mib="0"):
    start()
    if int(nccl_mib):
        linear(int(nccl_mib))
    free, total = ok(cu.cuMemGetInfo())
    assert total >= free >= 0.92 * total
    linear(int(0.92 * total) // MIB)
    assert ok(cu.cuMemGetInfo())[1] == total
    print(total // MIB, ok(cu.cuDeviceTotalMem(0)) // MIB)


def a_little_of_everything():
    start()
    function, (green, green_one) = kernel(), green_stream()
    assert ok(cu.cuMemGetInfo())[0] < ok(cu.cuDeviceTotalMem(0)) == 4096 * MIB
    for route in ROUTES:
        route(100)()
    assert refused(linear, 5000)
    assert refused(ordered, 5000)
    for stream in (0, ok(cu.cuStreamCreate(1)), green_one):
        ok(cu.cuMemFreeAsync(ok(cu.cuMemAllocAsync(MIB, stream)), stream))
        for _ in range(40):
            launch(function, 100_000, stream)
        ok(cu.cuStreamSynchronize(stream))
    ok(cu.cuGraphLaunch(captured(lambda stream: launch(function, 1000, stream))[0], 0))
    ok(cu.cuCtxSetLimit(cu.CUlimit.CU_LIMIT_STACK_SIZE, 2048))
    ok(cu.cuStreamDestroy(green_one))
    ok(cu.cuGreenCtxDestroy(green))
    ok(cu.cuCtxDestroy(ok(cu.cuCtxCreate(None, 0, 0))))


def what_the_driver_takes_unasked():
    start()
    assert refused(kernel, b".global .b8 table[%d];" % (4000 * MIB))
    assert refused(lambda: ok(cu.cuCtxSetLimit(cu.CUlimit.CU_LIMIT_STACK_SIZE, 32768)))
    assert really_held_mib() == CONTEXT_MIB
    # Local memory comes with a launch, where nothing can refuse it. The next block finds it.
    launch(kernel(b".local .b8 scratch[8192];"), 0)
    assert refused(linear, 3000)
    assert free_mib() == 4096 - really_held_mib()


def beside_a_process_that_has_grown_unasked():
    """The other one is stopped, so it can't tell of its growth itself."""
    if not (child := os.fork()):
        start()
        launch(kernel(b".local .b8 scratch[8192];"), 0)
        os.kill(os.getpid(), signal.SIGSTOP)
    try:
        os.waitpid(child, os.WUNTRACED)
        start()
        fill(lambda: linear(64))
    finally:
        os.kill(child, signal.SIGKILL)


def fill(take):
    """With no pause, in which the limiter's own thread might find what a block really takes."""
    while not refused(take):
        assert really_held_mib() <= 4096
    assert really_held_mib() > 4096 - 128


def blocks_that_leave_a_part_of_each_page():
    start()
    fill(lambda: ok(cu.cuMemAlloc(700 * 1024)))


def arrays_that_are_padded():
    """Each takes the MiB that it took on an H100."""
    start()
    for height, depth, mib in ((0, 0, 2), (3, 0, 2), (65, 0, 32), (257, 0, 96), (9, 33, 192)):
        shape, before = shaped(cu.CUDA_ARRAY3D_DESCRIPTOR(), height, depth), really_held_mib()
        made = ok(cu.cuArray3DCreate(shape))
        assert really_held_mib() - before == mib
        ok(cu.cuArrayDestroy(made))
        free = linear(free_mib() - mib + 2)
        assert refused(lambda shape=shape: ok(cu.cuArray3DCreate(shape)))
        free()


def a_pool_that_grows_in_steps():
    start()
    fill(lambda: ordered(17))
    most = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH
    reached = int(ok(cu.cuMemPoolGetAttribute(ok(cu.cuDeviceGetDefaultMemPool(0)), most)))
    assert CONTEXT_MIB + reached // MIB <= 4096


def nvml_alone():
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    for version in (None, pynvml.nvmlMemory_v2):
        memory = pynvml.nvmlDeviceGetMemoryInfo(card, version)
        print(memory.total // MIB, memory.used // MIB, memory.free // MIB)


def lookups():
    """By dlsym and by either cuGetProcAddress, found through itself too."""
    start()
    library, size = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t(5000 * MIB)
    address = ctypes.byref(ctypes.c_uint64())

    def through(finder, name, version, flags=0):
        found = ctypes.c_void_p()
        assert finder(name, ctypes.byref(found), version, ctypes.c_uint64(flags), None) == 0
        return ctypes.CFUNCTYPE(ctypes.c_int)(found.value)

    calls = [library.cuMemAlloc_v2, library.cuMemAllocAsync, library.cuMemAllocAsync_ptsz]
    finders = [library.cuGetProcAddress, library.cuGetProcAddress_v2]
    finders += [through(finders[1], b"cuGetProcAddress", version) for version in (11030, 12000)]
    for finder in finders:
        calls.append(through(finder, b"cuMemAlloc", 12000))
        twins = [through(finder, b"cuMemAllocAsync", 12000, flags) for flags in (1, 2)]
        assert len({ctypes.cast(twin, ctypes.c_void_p).value for twin in twins}) == 2
        calls += twins
    assert [call(address, size, None) for call in calls] == [2] * len(calls)


def fork_and_linger():
    """The child outlives its parent, and prints its PID."""
    start()
    linear(3000)
    if not os.fork():
        assert cu.cuMemAlloc(MIB)[0] == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED
        print(os.getpid(), flush=True)
        os.closerange(0, 3)
        time.sleep(60)


def fork_before_cuda():
    nvml_alone()
    if child := os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    start()
    linear(3000)
    assert refused(linear, 3000)


def then_exec(*command):
    start()
    linear(3000)
    os.execv(command[0], command)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
