"""PyTorch at steady loads. It answers a line `LOAD SECONDS` with its steps a second.

With an argument, all of its threads keep to that processor.
"""

import os
import sys
import time
from pathlib import Path

import torch


def training(sequences):
    layer = torch.nn.TransformerEncoderLayer(512, 8, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 6).cuda()
    optimiser = torch.optim.AdamW(model.parameters())
    batch = torch.randn(sequences, 128, 512, device="cuda")

    def step():
        optimiser.zero_grad()
        model(batch).square().mean().backward()
        optimiser.step()

    return step


def replay():
    """A few milliseconds of short kernels in one launch."""
    values = torch.zeros(2**23, device="cuda")
    values.sin_()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(200):
            values.sin_()
    return lambda: (graph.replay(), torch.cuda.synchronize())


def rate(step, seconds):
    began, steps = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        step()
        steps += 1
    torch.cuda.synchronize()
    return steps / (time.perf_counter() - began)


# Small batches leave a fast card waiting for launches, and large ones keep it busy.
LOADS = {"small": training(16), "large": training(48), "graph": replay()}
for step in LOADS.values():
    for _ in range(3):
        rate(step, 0.01)
for thread in Path("/proc/self/task").iterdir() if sys.argv[1:] else ():
    os.sched_setaffinity(int(thread.name), [int(sys.argv[1])])
print("ready", flush=True)
for line in sys.stdin:
    name, seconds = line.split()
    print(rate(LOADS[name], float(seconds)), flush=True)
