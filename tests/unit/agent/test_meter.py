"""Counts start and end with their pods, and outlive the agent."""

import asyncio
import json
import socket
import time
from contextlib import asynccontextmanager, suppress
from functools import wraps

import pytest
from msgspec.structs import replace

from builders import grant_text, typed_node, typed_pod, uuid
from gpuallot.agent.main import _build_context
from gpuallot.agent.metrics.card_time import add_card_time
from gpuallot.agent.metrics.exposition import Page
from gpuallot.agent.usage.meter import Meter
from gpuallot.agent.usage.sampler import UsageSampler, UsageSnapshot
from gpuallot.kube.client import Client
from gpuallot.model import names
from gpuallot.model.config import AgentConfig, Config
from gpuallot.model.pod import PodStatus
from gpuallot.model.use import Totals


def in_loop(test):
    return wraps(test)(lambda **arguments: asyncio.run(test(**arguments)))


def granted(name, created="2020-01-01T00:00:00Z"):
    pod = typed_pod(name, annotations={names.GRANT: grant_text(main=[(0, 4000, 0)])})
    metadata = replace(pod.metadata, uid=name, creation_timestamp=created)
    return replace(pod, metadata=metadata, status=PodStatus("Running"))


class Node:
    """An agent's meter, with an API server that is away and pods that the test brings."""

    def __init__(self, folder, client):
        settings = AgentConfig(state_dir=str(folder), cdi_dir=str(folder), cri_socket="/none")
        self.context = _build_context(Config(agent=settings), "node1", client, ())
        self.context.inventory.node = typed_node(16000).spec
        self.usage = UsageSampler(self.context.inventory, self.context.runtime)
        self.meter = Meter(self.context, self.usage)

    async def has(self, *pods):
        self.context.pods.by_uid = {pod.uid: pod for pod in pods}
        self.context.pods.informer.synced.set()
        await self.meter._follow()

    async def reads(self):
        self.usage.latest = UsageSnapshot(3, {uuid(0): {}}, {}, {uuid(0): Totals(0, 16000)})
        await self.meter._read()


@asynccontextmanager
async def agent(folder, *pods):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = f"http://127.0.0.1:{closed.getsockname()[1]}"
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
            "clusters": [{"name": "c", "cluster": {"server": server}}],
            "users": [{"name": "c", "user": {}}],
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        client = Client.connect(folder / "kubeconfig")
        node = Node(folder, client)
        await node.has(*pods)
        running = asyncio.create_task(node.meter.run())
        await asyncio.sleep(0)
        yield node
        running.cancel()
        with suppress(asyncio.CancelledError):
            await running
        await client.close()


def cards_of(tally):
    (seconds,) = tally.seconds.values()
    return seconds.granted / (tally.counted_at - tally.started_at)


@in_loop
async def test_a_pod_is_counted_from_its_binding_and_once_through_a_restart(tmp_path):
    old, brief = granted("old"), granted("brief")
    async with agent(tmp_path, old) as node:
        before = time.time()
        await node.has(old, brief)
        await node.has(old)
        await node.reads()
        first, ended = await node.meter.checkpoint()
        assert (first.started_at, first.ended) == (1577836800, False)
        assert (ended.name, ended.ended, ended.started_at > before - 1) == ("brief", True, True)
        assert first.idle_seconds is not None
    async with agent(tmp_path, old) as node:
        assert (await node.meter.checkpoint())[0].idle_seconds is None
        await node.reads()
        second, still_ended = await node.meter.checkpoint()
        assert (second.started_at, still_ended) == (first.started_at, ended)
        assert cards_of(second) == pytest.approx(0.25)
        add_card_time(page := Page(), "node1", node.meter)
        series = dict(line.rsplit(" ", 1) for line in page.encode().decode().splitlines())
        (team,) = (v for k, v in series.items() if k.startswith("gpuallot_granted_card_seconds"))
        assert float(team) < 3600


@in_loop
async def test_what_came_and_went_while_the_agent_was_away_is_not_charged_beyond_that(tmp_path):
    async with agent(tmp_path, granted("gone")) as node:
        (last,) = await node.meter.checkpoint()
    async with agent(tmp_path, granted("waited")) as node:
        waited, gone = await node.meter.checkpoint()
    assert (gone.ended, gone.counted_at) == (True, last.counted_at)
    assert waited.started_at >= last.counted_at


@pytest.mark.parametrize("text", ["", "{", '{"version": 2, "savedAt": 0}', "[]"])
@in_loop
async def test_without_its_file_the_meter_still_knows_the_granted_time(tmp_path, text):
    (tmp_path / "meter.json").write_text(text)
    async with agent(tmp_path, granted("old")) as node:
        (tally,) = await node.meter.checkpoint()
    assert (tally.started_at, cards_of(tally)) == (1577836800, pytest.approx(0.25))


@in_loop
async def test_a_card_that_drops_off_the_node_is_still_granted(tmp_path):
    async with agent(tmp_path, pod := granted("old")) as node:
        node.context.inventory.node = typed_node({"memoryMiB": 16000, "uuid": uuid(5)}).spec
        await node.has(pod)
        (tally,) = await node.meter.checkpoint()
    assert list(tally.held.values()) == [250_000]


@in_loop
async def test_ended_pods_take_bounded_room_and_the_newest_stay(tmp_path):
    async with agent(tmp_path) as node:
        await node.has(*(granted(f"{n:0250}") for n in range(600)))
        await node.has()
        ended = await node.meter.checkpoint()
    assert int(ended[-1].name) == 599
    assert 300 < len(ended) < 600
    assert (tmp_path / "meter.json").stat().st_size < 410_000
