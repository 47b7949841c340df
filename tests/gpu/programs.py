"""`programs.py NAME [SHARE_MIB]`: a framework's ordinary work, for the Python that has it.

Each program gives its results, which must not depend on a limiter, and a function that allocates.
In a share it then allocates until it is refused. The last line printed is the report, in JSON.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import time

BLOCK = 64 * 2**20
# Long enough for the test to see the full share in NVML.
HOLD_SECONDS = 0.5


def seeded_torch():
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    import torch

    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    return torch


def torch_block(size):
    import torch

    return torch.ones(size // 4, device="cuda")


def trained(torch, model, batch, steps=20):
    optimiser, losses = torch.optim.AdamW(model.parameters()), []
    for _ in range(steps):
        optimiser.zero_grad()
        loss = (model(batch).float() - 1).square().mean()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def perceptron(torch):
    layers = torch.nn.Linear(1024, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 1024)
    return torch.nn.Sequential(*layers).cuda(), torch.randn(512, 1024, device="cuda")


def training():
    """cuDNN, cuBLAS, attention, cuFFT and cuSOLVER."""
    torch = seeded_torch()
    nn = torch.nn
    model = nn.Sequential(
        *(nn.Conv2d(3, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.Flatten(2)),
        nn.TransformerEncoderLayer(1024, 8, batch_first=True),
    ).cuda()
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        losses = trained(torch, model, torch.randn(32, 3, 32, 32, device="cuda"))
    square = torch.randn(256, 256, device="cuda")
    others = torch.fft.fft2(square).abs(), torch.linalg.inv(square)
    return losses + [each.sum().item() for each in others], torch_block


def compiled():
    """This mode also captures CUDA graphs."""
    torch = seeded_torch()
    model, batch = perceptron(torch)
    return trained(torch, torch.compile(model, mode="reduce-overhead"), batch), torch_block


def graphs():
    torch = seeded_torch()
    (model, batch), sums, stream = perceptron(torch), [], torch.cuda.Stream()
    result = torch.empty_like(batch)
    torch.cuda.synchronize()
    with torch.no_grad(), torch.cuda.stream(stream):
        for _ in range(20):
            # Work is still in flight when each capture begins.
            for _ in range(50):
                model(batch)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                result.copy_(model(batch).relu())
            for _ in range(50):
                graph.replay()
            sums.append(result.sum().item())
            batch += 1
    return sums, torch_block


def loader():
    """Its workers are forked from a process that uses CUDA."""
    torch = seeded_torch()
    total = torch.zeros((), dtype=torch.int64, device="cuda")
    batches = torch.utils.data.DataLoader(
        range(1000), 10, num_workers=4, pin_memory=True, multiprocessing_context="fork"
    )
    for batch in batches:
        total += batch.cuda(non_blocking=True).sum()
    return [total.item()], torch_block


def double(tensor):
    tensor *= 2
    return tensor.sum().item()


def processes():
    """A second process, which lives on, writes to the first one's memory."""
    torch = seeded_torch()
    shared = torch.ones(2**20, device="cuda")
    worker = multiprocessing.get_context("spawn").Pool(1)
    results = [worker.apply(double, [shared]), shared.sum().item()]
    return results, lambda size: (worker, torch_block(size))


def nccl():
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch = seeded_torch()
    store = torch.distributed.FileStore(tempfile.mkstemp()[1], 1)
    torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    model, batch = perceptron(torch)
    losses = trained(torch, torch.nn.parallel.DistributedDataParallel(model), batch)
    torch.distributed.all_reduce(batch)
    torch.distributed.destroy_process_group()
    return [*losses, batch.sum().item()], torch_block


def generation():
    os.environ["HF_HUB_OFFLINE"] = "1"
    torch = seeded_torch()
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
    with torch.device("cuda"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=4, **shape)).bfloat16().eval()
        prompts = torch.randint(3, 32000, (4, 32))
    tokens = model.generate(prompts, min_new_tokens=48, max_new_tokens=48, do_sample=False)
    return tokens.flatten().tolist(), torch_block


def triton_tuned():
    """Tuning loads a module for each choice, and times it with events."""
    torch = seeded_torch()
    import triton
    import triton.language as tl

    # Triton looks a kernel's names up among its module's globals.
    globals()["tl"] = tl

    @triton.autotune([triton.Config({"width": width}) for width in (256, 1024)], key=[])
    @triton.jit
    def square(source, target, width: tl.constexpr):
        places = tl.program_id(0) * width + tl.arange(0, width)
        tl.store(target + places, tl.load(source + places) * tl.load(source + places))

    source = torch.randn(2**22, device="cuda")
    target = torch.empty_like(source)
    square[lambda chosen: (len(source) // chosen["width"],)](source, target)
    return [target.sum().item()], torch_block


def jax_training():
    # Tuning picks kernels by their speed, and they round differently.
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"
    import jax
    import jax.numpy as jnp

    assert jax.default_backend() == "gpu"
    weights, batch = jax.random.normal(jax.random.key(0), (2, 1024, 1024)) / 32
    step = jax.jit(jax.value_and_grad(lambda w: jnp.mean((jnp.tanh(batch @ w) @ w - 1) ** 2)))
    losses = []
    for _ in range(20):
        loss, slope = step(weights)
        weights -= slope
        losses.append(float(loss))
    return losses, lambda size: jnp.ones(size // 4).block_until_ready()


def cupy_arrays():
    import cupy

    square = cupy.random.default_rng(0).random((512, 512))
    with cupy.cuda.Stream(non_blocking=False):
        results = square @ square, abs(cupy.fft.fft2(square)), cupy.sort(square)[:, 0]
        sums = [float(each.sum()) for each in results]
    return sums, lambda size: cupy.ones(size // 8)


def numba_kernel():
    import numpy as np

    # numba-cuda 0.30 still looks for this, which NumPy 2.5 has dropped.
    np.row_stack = np.vstack
    from numba import cuda

    @cuda.jit
    def add_place(values):
        place = cuda.grid(1)
        values[place] += place

    values = cuda.to_device(np.zeros(2**20))
    for _ in range(500):
        add_place[2**12, 2**8](values)
    return [float(values.copy_to_host().sum())], lambda size: cuda.device_array(size, np.uint8)


def fill(allocate, share):
    """The first refusal's words."""
    held = []
    while len(held) * BLOCK <= share:
        try:
            held.append(allocate(BLOCK))
        except Exception as error:  # noqa: BLE001
            time.sleep(HOLD_SECONDS)
            return f"{type(error).__name__}: {error}"
    sys.exit("it was given more than its share")


if __name__ == "__main__":
    name, *share_mib = sys.argv[1:]
    results, allocate = globals()[name]()
    refusal = fill(allocate, int(share_mib[0]) * 2**20) if share_mib else None
    print(f"\n{json.dumps({'results': results, 'refusal': refusal})}")
