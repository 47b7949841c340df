"""A scenario from a list of nodes and a list of pods, in the columns of Alibaba's 2023 trace."""

from functools import cache
from pathlib import Path
from typing import Final

import numpy as np

from gpuallot.files.tables import TableRow, read_table
from gpuallot.model.cards import MAX_CARDS, Card, GPUNodeSpec
from gpuallot.model.demand import Constraints, Demand, PodDemand
from gpuallot.model.text import quoted
from gpuallot.placement.fleet import Flags
from gpuallot.placement.hosts import UNLIMITED, Host
from gpuallot.replay.scenario import CARD, MAX_ARRIVALS, Job, Machine, Request, Scenario

MAX_MACHINES: Final = 20_000

_NODE_COLUMNS: Final = ("sn", "cpu_milli", "memory_mib", "gpu", "model")
POD_COLUMNS: Final = ("name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli")


def read_trace(nodes: Path, pods: Path) -> Scenario:
    """Read the two tables. Raises InputError."""
    machines = read_machines(nodes)
    models = np.array([m.spec.cards[0].model if m.spec.cards else "" for m in machines])

    @cache
    def allowed(wanted: tuple[str, ...]) -> Flags:
        return np.isin(models, wanted) if wanted else np.ones(len(models), bool)

    @cache
    def request(cards: int, milli: int, wanted: tuple[str, ...], host: Host) -> Request:
        whole, constraints = milli == CARD, Constraints(wanted)
        container = Demand(cards, whole, 0 if whole else milli, constraints=constraints)
        demand = PodDemand({"main": container}, (("main",),)) if cards else None
        each = np.broadcast_to(milli, len(models))
        return Request(demand, host, each, allowed(wanted), cards * milli)

    jobs = [
        Job(row.cells["name"], request(*gpus_in(row), host_in(row)))
        for row in read_table(pods, POD_COLUMNS, MAX_ARRIVALS)
    ]
    return Scenario(machines, jobs)


def read_machines(nodes: Path) -> list[Machine]:
    """Read the table of nodes. Raises InputError."""
    machines: dict[str, Machine] = {}
    for row in read_table(nodes, _NODE_COLUMNS, MAX_MACHINES):
        name = row.cells["sn"]
        if name in machines or not name:
            raise row.error(f"node {quoted(name)} is listed twice" if name else "sn is empty")
        # A trace gives a share as one fraction, so a card has as many MiB as thousandths.
        count, model = row.number("gpu", MAX_CARDS), row.cells["model"]
        cards = tuple(Card(f"{index}", model, CARD) for index in range(count))
        machines[name] = Machine(name, GPUNodeSpec(cards, shares_per_card=CARD), host_in(row))
    return list(machines.values())


def host_in(row: TableRow) -> Host:
    cpu, ram = UNLIMITED.cpu_milli, UNLIMITED.ram_mib
    return Host(row.number("cpu_milli", cpu), row.number("memory_mib", ram))


def gpus_in(row: TableRow) -> tuple[int, int, tuple[str, ...]]:
    cards, milli = row.number("num_gpu", MAX_CARDS), row.number("gpu_milli", CARD)
    if not cards:
        return 0, 0, ()
    if not milli:
        raise row.error(f"num_gpu is {cards} and gpu_milli is 0; a whole card is {CARD}")
    models = {model.strip() for model in row.cells.get("gpu_spec", "").split("|")}
    return cards, milli, tuple(sorted(models - {""}))
