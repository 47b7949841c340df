"""Tidy the cluster once after an uninstall: `python -m gpuallot.agent.uninstall.sweeper NAMESPACE`.

Nothing else would lift our scheduling gates, or take back the counts and the condition that agents
wrote on their Nodes. It ends by removing itself, and with that its rights.
"""

import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from typing import Any, Final, TypeVar

import msgspec

from gpuallot.daemon import run_until_signalled, start_logging
from gpuallot.install.names import AGENT
from gpuallot.kube import paths
from gpuallot.kube.claims import serves_claims
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.informer import Informer
from gpuallot.kube.pods import lift_gates
from gpuallot.model import names
from gpuallot.model.claims import ResourceClaim
from gpuallot.model.node_condition import UNHEALTHY, ConditionedNode
from gpuallot.model.objects import Metadata, Object, Value
from gpuallot.model.pod import Pod
from gpuallot.model.quantity import parse_quantity
from gpuallot.model.tickets import TICKET_DRIVER, TICKET_GATE, is_counted

_log = logging.getLogger("gpuallot.agent.uninstall.sweeper")
_O = TypeVar("_O", bound=Object)

_SELF: Final = "gpuallot-sweeper"
_LEFTOVER: Final = "gpuallot-leftover"
_GATES: Final = (TICKET_GATE, *names.GATES)
_RBAC: Final = "rbac.authorization.k8s.io/v1"
# The API server takes it from the agent's User-Agent.
_MANAGER: Final = "gpuallot"
# Long enough for a pod that the webhook had already answered for to be stored.
_REST_SECONDS: Final = 2.0


class _Managed(Value, frozen=True):
    manager: str = ""
    fields_v1: dict[str, Any] = {}


class _Metadata(Metadata, frozen=True):
    managed_fields: tuple[_Managed, ...] = ()


class _Node(ConditionedNode, frozen=True, kw_only=True):
    metadata: _Metadata = _Metadata()

    def own_counts(self) -> set[str]:
        """Those that an agent set last, or kept as a plugin had left them.

        A plugin's are set by the kubelet. Where tickets are on offer, no other manager has one.
        """
        has_tickets = parse_quantity(self.status.allocatable.get(names.TICKET, "0")) > 0
        kept = filter(is_counted, self._set_by("kubelet")) if has_tickets else ()
        return {*self._set_by(_MANAGER), *kept}

    def _set_by(self, manager: str) -> set[str]:
        return {
            field.removeprefix("f:")
            for each in self.metadata.managed_fields
            if each.manager == manager
            for side in ("f:capacity", "f:allocatable")
            for field in each.fields_v1.get("f:status", {}).get(side, {})
            if field.startswith("f:")
        }


class Sweeper:
    """Lifts our gates, removes our counts, and then deletes itself."""

    def __init__(self, client: Client, namespace: str) -> None:
        self._client = client
        self._apps = f"/apis/apps/v1/namespaces/{namespace}"

    async def run(self) -> None:
        while True:
            try:
                await self._sweep_until_clean()
                if not await self._has_claims():
                    await self._delete(f"{self._apps}/daemonsets/{_LEFTOVER}")
                await self._leave()
                return
            except KubeError as error:
                _log.warning("not finished: %s", error)
                await asyncio.sleep(_REST_SECONDS)

    async def _sweep_until_clean(self) -> None:
        clean = 0
        # A new install has its own use for gates and counts.
        while clean < 2 and not await self._client.find(f"/apis/{_RBAC}/clusterroles/{AGENT}"):
            await asyncio.sleep(_REST_SECONDS if clean else 0)
            clean = 0 if await self._sweep() else clean + 1

    async def _sweep(self) -> bool:
        """Whether there was anything to do."""
        unbound = {"fieldSelector": "spec.nodeName="}
        pods = await self._list(paths.PODS, Pod, lambda p: any(map(p.has_gate, _GATES)), unbound)
        for pod in pods:
            lift = partial(lift_gates, self._client, pod, filter(pod.has_gate, _GATES))
            await _attempt(f"gates of pod {pod.full_name}", lift)
        nodes = await self._list(
            paths.NODES, _Node, lambda node: bool(node.own_counts() or node.gpu_condition)
        )
        for node in nodes:
            await _attempt(f"counts of node {node.name}", partial(self._remove_counts, node))
        if pods or nodes:
            await asyncio.sleep(_REST_SECONDS)
        return bool(pods or nodes)

    async def _remove_counts(self, node: _Node) -> None:
        """A kubelet that restarts fails pods beyond a count, but passes over a name it lacks."""
        gone = dict.fromkeys(node.own_counts())
        conditions = [{"$patch": "delete", "type": UNHEALTHY}]
        patch = {"status": {"capacity": gone, "allocatable": gone, "conditions": conditions}}
        await self._client.merge_lists(f"{paths.NODES}/{node.name}/status", patch)

    async def _has_claims(self) -> bool:
        """Whether some pod may yet need the DaemonSet in order to end."""

        def may_be_ours(claim: ResourceClaim) -> bool:
            return bool(claim.devices_of(TICKET_DRIVER) or claim.cards)

        served = await serves_claims(self._client)
        return served and bool(await self._list(paths.CLAIMS, ResourceClaim, may_be_ours))

    async def _leave(self) -> None:
        """No right outlasts the role, so the binding is left to the garbage collector."""
        role = f"/apis/{_RBAC}/clusterroles/{_SELF}"
        uid = msgspec.json.decode(await self._client.get(role), type=Object).metadata.uid
        owner = {"apiVersion": _RBAC, "kind": "ClusterRole", "name": _SELF, "uid": uid}
        binding = f"/apis/{_RBAC}/clusterrolebindings/{_SELF}"
        await self._client.merge(binding, {"metadata": {"ownerReferences": [owner]}})
        await self._delete(f"{self._apps}/deployments/{_SELF}")
        await self._delete(role)

    async def _delete(self, path: str) -> None:
        try:
            await self._client.delete(path)
        except KubeError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise

    async def _list(
        self,
        path: str,
        kind: type[_O],
        keep: Callable[[_O], bool],
        selectors: dict[str, str] | None = None,
    ) -> list[_O]:
        informer = Informer(self._client, path, kind, lambda *_: None, selectors, keep)
        await informer.read()
        return list(informer.items.values())


async def _attempt(what: str, remove: Callable[[], Awaitable[None]]) -> None:
    """One refusal must not hold up the others. The next sweep finds it again."""
    try:
        await remove()
        _log.info("removed the %s", what)
    except KubeError as error:
        _log.warning("can't remove the %s: %s", what, error)


async def _main(namespace: str) -> None:
    client = Client.connect(None)
    # Its own last steps bring the signal, which must not cut them short.
    finish = partial(asyncio.sleep, _REST_SECONDS)
    await run_until_signalled([Sweeper(client, namespace).run()], before_stop=finish)
    await client.close()


if __name__ == "__main__":
    start_logging()
    asyncio.run(_main(sys.argv[1]))
