"""What the CUDA programs here have in common, over NVIDIA's own bindings."""

import ctypes
from contextlib import suppress

import pynvml
from cuda.bindings import driver as cu

MIB = 2**20
CONTEXT_MIB = 302
GLOBAL = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
FLOAT = cu.CUarray_format.CU_AD_FORMAT_FLOAT


class OutOfMemoryError(Exception):
    pass


def ok(returned):
    code, *values = returned
    if code == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError
    assert code == cu.CUresult.CUDA_SUCCESS, code
    return values[0] if len(values) == 1 else values


def refused(call, *arguments):
    with suppress(OutOfMemoryError):
        call(*arguments)
        return False
    return True


def start(device=0):
    ok(cu.cuInit(0))
    ok(cu.cuCtxSetCurrent(ok(cu.cuDevicePrimaryCtxRetain(device))))


def free_mib():
    return ok(cu.cuMemGetInfo())[0] // MIB


def really_held_mib(index=0):
    """By the driver's own list, which the limiter leaves alone."""
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(index)
    return sum(p.usedGpuMemory for p in pynvml.nvmlDeviceGetComputeRunningProcesses(card)) // MIB


def on_card(properties, device=0):
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device
    return properties


def instantiate(graph):
    return ok(cu.cuGraphInstantiate(graph, 0))


def captured(work):
    stream = ok(cu.cuStreamCreate(1))
    ok(cu.cuStreamBeginCapture(stream, GLOBAL))
    result = work(stream)
    return instantiate(ok(cu.cuStreamEndCapture(stream))), result


def kernel(text=b"", name=b"spin"):
    return ok(cu.cuModuleGetFunction(ok(cu.cuModuleLoadData(text + b"\0")), name))


def launch(function, nanoseconds, stream=0):
    parameters = (nanoseconds,), (ctypes.c_uint64,)
    ok(cu.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, parameters, 0))


def green_stream():
    green = ok(cu.cuGreenCtxCreate(None, 0, 1))
    return green, ok(cu.cuGreenCtxStreamCreate(green, 1, 0))


# Routes. Each takes MiB, and gives the function that frees them.


def linear(mib):
    address = ok(cu.cuMemAlloc(mib * MIB))
    return lambda: ok(cu.cuMemFree(address))


def pitched(mib):
    # Each row is padded to twice its width.
    address, pitch = ok(cu.cuMemAllocPitch(256, mib * MIB // 512, 4))
    assert pitch == 512
    return lambda: ok(cu.cuMemFree(address))


def managed(mib):
    address = ok(cu.cuMemAllocManaged(mib * MIB, 1))
    return lambda: ok(cu.cuMemFree(address))


def ordered(mib):
    address = ok(cu.cuMemAllocAsync(mib * MIB, 0))
    return lambda: (ok(cu.cuMemFreeAsync(address, 0)), ok(cu.cuStreamSynchronize(0)))


def pool(mib):
    own = ok(cu.cuMemPoolCreate(on_card(cu.CUmemPoolProps())))
    address = ok(cu.cuMemAllocFromPoolAsync(mib * MIB, own, 0))
    # The block outlives its pool.
    ok(cu.cuMemPoolDestroy(own))
    return lambda: ok(cu.cuMemFreeAsync(address, 0))


def virtual(mib, device=0):
    handle = ok(cu.cuMemCreate(mib * MIB, on_card(cu.CUmemAllocationProp(), device), 0))
    address = ok(cu.cuMemAddressReserve(mib * MIB, 0, 0, 0))
    ok(cu.cuMemMap(address, mib * MIB, 0, handle, 0))
    # The mapping alone keeps the memory.
    ok(cu.cuMemRelease(handle))
    return lambda: ok(cu.cuMemUnmap(address, mib * MIB))


def shaped(shape, height, depth=None):
    shape.Format, shape.NumChannels, shape.Width, shape.Height = FLOAT, 4, 16384, height
    if depth:
        shape.Depth = depth
    return shape


def array(mib):
    made = ok(cu.cuArrayCreate(shaped(cu.CUDA_ARRAY_DESCRIPTOR(), mib * 4)))
    return lambda: ok(cu.cuArrayDestroy(made))


def volume(mib):
    made = ok(cu.cuArray3DCreate(shaped(cu.CUDA_ARRAY3D_DESCRIPTOR(), 8, mib // 2)))
    return lambda: ok(cu.cuArrayDestroy(made))


def mipmap(mib):
    # The second level adds a quarter.
    shape = shaped(cu.CUDA_ARRAY3D_DESCRIPTOR(), mib * 4 * 4 // 5)
    made = ok(cu.cuMipmappedArrayCreate(shape, 2))
    return lambda: ok(cu.cuMipmappedArrayDestroy(made))


def _freeing_graph_memory(address):
    return lambda: (ok(cu.cuMemFree(address)), ok(cu.cuDeviceGraphMemTrim(0)))


def graph_node(mib):
    graph, wanted = ok(cu.cuGraphCreate(0)), cu.CUDA_MEM_ALLOC_NODE_PARAMS()
    on_card(wanted.poolProps)
    wanted.bytesize = mib * MIB
    ok(cu.cuGraphAddMemAllocNode(graph, None, 0, wanted))
    ok(cu.cuGraphLaunch(instantiate(graph), 0))
    # The field is a view, which would outlive what it points into.
    return _freeing_graph_memory(int(wanted.dptr))


def graph_capture(mib):
    graph, address = captured(lambda stream: ok(cu.cuMemAllocAsync(mib * MIB, stream)))
    ok(cu.cuGraphUpload(graph, 0))
    ok(cu.cuGraphLaunch(graph, 0))
    return _freeing_graph_memory(address)


ROUTES = [
    *(linear, pitched, managed, ordered, pool, virtual),
    *(array, volume, mipmap, graph_node, graph_capture),
]
