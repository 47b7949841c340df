"""Control with no cluster: a test feeds its watches, and the API server's answers are canned."""

import asyncio
import json
import re
from collections import defaultdict
from contextvars import ContextVar
from types import SimpleNamespace

import msgspec
from aiohttp import test_utils, web

from builders import GRANT, grant_text, pod, share, typed_node, uuid
from gpuallot.control.main import Control
from gpuallot.control.scheduler.extender import _BindRequest
from gpuallot.kube.client import Client
from gpuallot.kube.login import Login
from gpuallot.model.claims import CARD_DRIVER, ResourceClaim, device_name
from gpuallot.model.config import Config
from gpuallot.model.pod import Pod

# The API server and its client, while `play` runs.
_STAGE = ContextVar("stage")


class Scene:
    """Control on node1. `answers` has statuses to give in turn, by method and end of the path."""

    def __init__(self, *cards, config=None):
        self.objects, self.answers, self.asked = {}, {}, []
        self.heard = defaultdict(asyncio.Event)
        stage = _STAGE.get(None)
        client = stage.client if stage else Client(Login("http://unused"))
        self.control = Control(config or Config(), client)
        if stage:
            stage.answer = self._answer
        self.control._discovery.served = True
        self.control._ready.set()
        self.control._leadership._leading.set()
        self.cache = self.control._cache
        self.cache.on_gpu_node(None, typed_node(*cards))
        self.cache.on_agent("node1", alive=True)

    async def _answer(self, request):
        body = json.loads(await request.read() or "{}")
        path = re.sub("^.*?/v1/(namespaces/[^/]*/)?", "", request.path)
        key = f"{request.method} {path}" + "?dry" * bool(
            body.get("deleteOptions", {}).get("dryRun")
        )
        self.asked.append((key, body))
        self.heard[key].set()
        status = (self.answers.get(key) or [200]).pop(0)
        if isinstance(status, asyncio.Event):
            status = await status.wait() and 200
        found = self.objects.get(path.removesuffix("/status"))
        status = 404 if request.method == "GET" and found is None else status
        return web.json_response(
            found if found and status == 200 else {"message": "no"}, status=status
        )

    def sent(self, key):
        return [body for asked, body in self.asked if asked == key]

    def add_pod(self, name, limits=None, **fields):
        manifest = pod(name, limits, schedulerName="gpuallot", **fields)
        manifest["metadata"]["uid"] = name
        self.objects[f"pods/{name}"] = manifest
        self.control._pods._store(name, made := msgspec.convert(manifest, Pod))
        return made

    def add_resident(self, name, mib):
        grant = {GRANT: grant_text(main=[(0, mib, 0)])}
        return self.add_pod(name, share(mib), annotations=grant, nodeName="node1")

    def add_claim(self, name, card, users):
        device = {"driver": CARD_DRIVER, "pool": "node1", "device": device_name(uuid(card))}
        status = {
            "allocation": {"devices": {"results": [device | {"request": "gpu"}]}},
            "reservedFor": [{"uid": user} for user in users],
        }
        body = {"metadata": {"name": name, "uid": name}, "status": status}
        self.objects[f"resourceclaims/{name}"] = body
        self.cache.on_claim(None, msgspec.convert(body, ResourceClaim))
        entries = [{"name": "gpu", "resourceClaimName": name}]
        return [self.add_pod(user, resourceClaims=entries) for user in users]

    async def bind(self, name):
        request = _BindRequest(name, "default", name, "node1")
        return (await self.control._extender._bind(request))["Error"]

    def freed(self, claim):
        return bool(self.sent(f"PATCH resourceclaims/{claim}/status"))

    async def until(self, key):
        await self.heard[key].wait()


def play(scenario):
    async def staged():
        async def answer(request):
            return await stage.answer(request)

        async with test_utils.RawTestServer(answer) as server:
            stage = SimpleNamespace(client=Client(Login(f"http://127.0.0.1:{server.port}")))
            _STAGE.set(stage)
            try:
                await asyncio.wait_for(scenario(), 60)
            finally:
                await stage.client.close()

    asyncio.run(staged())
