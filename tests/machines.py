"""Machines with links, and the saved ones that lie beside the checkout."""

from pathlib import Path

import pytest
from hypothesis import strategies as st

from builders import gpu_node, uuid

SAVED = Path(__file__).parents[2] / "shared/topologies"


def saved(name):
    if not (SAVED / name).exists():
        pytest.skip(f"third-party data is not in the repository: no {SAVED / name}")
    return SAVED / name


def under(*switches, numa=0, **fields):
    return {"numa": numa, "place": {"switches": list(switches)}, **fields}


def card(*switches, **fields):
    return {"memoryMiB": 16384} | under(*switches, **fields)


def nvlinks(*pairs, count=2):
    return [{"cards": [uuid(a), uuid(b)], "count": count} for a, b in pairs]


def bridged():
    return gpu_node(*[16384] * 8, nvlinks=nvlinks((0, 2), (1, 3), (4, 5), (6, 7)))


def one_nic(**fields):
    return gpu_node(card("a"), card("b"), nics=[under("b", pciAddress="0000:40:00.0", **fields)])


@st.composite
def spots(draw):
    """The names on the way down include those above them, so that they always make a tree."""
    numa, root, *turns = draw(st.lists(st.integers(0, 1), min_size=2, max_size=4))
    names = [f"s{numa}{root}" + "".join(map(str, turns[:n])) for n in range(1, len(turns) + 1)]
    return {"numa": numa, "place": {"hostBridge": f"r{numa}{root}", "switches": names}}


@st.composite
def machines(draw, most=7):
    count = draw(st.integers(2, most))
    cards = [
        {"memoryMiB": 16384, "pciAddress": f"0000:{n + 1:02x}:00.0"} | draw(spots())
        for n in range(count)
    ]
    nics = [
        {"pciAddress": f"0000:{n + 128:02x}:00.0", "rdma": [f"mlx5_{n}"]} | spot
        for n, spot in enumerate(draw(st.lists(spots(), max_size=3)))
    ]
    pairs = [(a, b) for b in range(count) for a in range(b)]
    counts = draw(st.dictionaries(st.sampled_from(pairs), st.integers(1, 2)))
    links = [link for pair, n in counts.items() for link in nvlinks(pair, count=n)]
    return gpu_node(*cards, nvlinks=links, nics=nics)


def mig_uuid(gpu, index):
    return f"MIG-00000000-0000-0000-{gpu:04}-{index:012}"


def instance(gpu, index, profile="1g.10gb", **mig):
    """Of an 80 GB A100."""
    size = int(profile.partition("gb")[0].rpartition(".")[2])
    place = {"parent": uuid(gpu), "profile": profile, "index": index, "gpuInstance": index + 1}
    card = {"uuid": mig_uuid(gpu, index), "model": f"NVIDIA A100 MIG {profile}"}
    return card | {"memoryMiB": size * 1024 - 512, "mig": place | mig}


def a100(gpu):
    return {"uuid": uuid(gpu), "model": "NVIDIA A100", "memoryMiB": 81920}
