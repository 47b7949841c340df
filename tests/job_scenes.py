"""Control with its line of jobs running. A test plays the scheduler and the watches."""

import asyncio
import copy
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from functools import wraps

import msgspec

from builders import GPU, GRANT, grant_text, pod, typed_node
from gpuallot.control.scheduler.extender import _BindRequest, _Candidates
from gpuallot.model import names
from gpuallot.model.config import Config
from gpuallot.model.node import Node
from gpuallot.model.pod import Pod
from scenes import Scene, play

MIB = 10000
CARD = {GPU: 1}
LEASE = "leases/gpuallot-control"
REFUSED = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


class Jobs(Scene):
    """Nodes node1, node2 and so on, with that many cards each."""

    def __init__(self, *sizes, **settings):
        super().__init__(MIB, config=msgspec.convert({"control": settings}, Config))
        self.service = self.control._job_service
        self.nodes = [f"node{number + 1}" for number in range(len(sizes))]
        for name, size in zip(self.nodes, sizes, strict=True):
            self.cache.on_gpu_node(None, typed_node(*[MIB] * size, name=name))
            self.cache.on_agent(name, alive=True)
            self.cache.on_node(None, msgspec.convert({"metadata": {"name": name}}, Node))

    @asynccontextmanager
    async def leading(self):
        await self.service.record.load()
        parts = asyncio.gather(*self.service.take_over())
        try:
            yield self
        finally:
            parts.cancel()
            with suppress(asyncio.CancelledError):
                await parts

    def put(self, name, limits=CARD, *, gang="", size=2, on=None, status=None, **spec):
        """`on` is a node and a card's index, for a pod that runs."""
        annotations = spec.pop("annotations", {}) | ({names.GANG_SIZE: str(size)} if gang else {})
        if on:
            mib = int(limits.get("gpuallot.io/memory", f"{MIB}Mi")[:-2])
            annotations[GRANT] = grant_text(main=[(on[1], mib, 100 * (mib == MIB))])
            spec["nodeName"] = on[0]
        elif gang:
            spec.setdefault("schedulingGates", [{"name": names.JOB_GATE}])
        manifest = pod(name, limits, annotations=annotations, schedulerName="gpuallot", **spec)
        manifest["metadata"] |= {
            "uid": name,
            "labels": {names.GANG: gang} if gang else {},
            "creationTimestamp": f"{datetime.now(UTC):%FT%TZ}",
        }
        self.show(manifest | {"status": status or {}})

    def show(self, manifest):
        name = manifest["metadata"]["name"]
        self.objects[f"pods/{name}"] = manifest
        self.control._pods._store(name, msgspec.convert(manifest, Pod))

    def change(self, name, part, **fields):
        manifest = copy.deepcopy(self.objects[f"pods/{name}"])
        manifest[part] |= fields
        self.show(manifest)

    def remove(self, *pods):
        for name in pods:
            self.control._pods._store(name, None)

    def gang(self, name, members=2, limits=CARD, **fields):
        fields.setdefault("size", members)
        for rank in range(members):
            self.put(f"{name}{rank}", limits, gang=name, **fields)
        return [f"{name}{rank}" for rank in range(members)]

    async def released(self, *pods):
        await until(lambda: all(self.sent(f"PATCH pods/{name}") for name in pods))

    async def choose(self, name, nodes=None):
        """The nodes that pass, and why the others don't."""
        listed = msgspec.Raw(msgspec.json.encode(nodes or self.nodes))
        asked = _Candidates(self.control._pods.items[name], listed)
        reply = msgspec.json.decode(
            msgspec.json.encode(await self.control._extender._choose(asked))
        )
        return reply["NodeNames"], reply.get("FailedAndUnresolvableNodes", {})

    async def arrive(self, name, nodes=None):
        """Filter the pod and start its bind call, whose task gives the error."""
        (node,), _ = await self.choose(name, nodes)

        async def bind():
            request = _BindRequest(name, "default", name, node)
            return (await self.control._extender._bind(request))["Error"]

        task = asyncio.create_task(bind())
        await asyncio.sleep(0)
        return task

    async def start(self, *pods):
        await self.released(*pods)
        calls = [await self.arrive(name) for name in pods]
        assert not any(await asyncio.gather(*calls))
        return self.bindings()

    def bindings(self):
        sent = (body for key, body in self.asked if key.endswith("/binding"))
        return {body["metadata"]["name"]: body["target"]["name"] for body in sent}

    def evicted(self):
        return sorted(b["metadata"]["name"] for key, b in self.asked if key.endswith("/eviction"))

    def events(self, reason):
        sent = (event for event in self.sent("POST events") if event["reason"] == reason)
        return {event["involvedObject"]["name"]: event["message"] for event in sent}

    async def waits(self, name):
        """Until a pass has found that the gang can't start."""
        dispatcher, key = self.service._dispatcher, self.control._jobs.key_of(name)
        await until(lambda: key in dispatcher.aside or key in dispatcher._line)
        await until(lambda: not dispatcher.is_behind)


def scene_test(test):
    """Run a test that is a coroutine, with its parameters."""

    @wraps(test)
    def run(**parameters):
        play(lambda: test(**parameters))

    return run
