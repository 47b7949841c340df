"""The API server's admission reviews."""

import asyncio
import base64
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeAlias

import msgspec
from aiohttp import web

from gpuallot.control.dra.discovery import DRADiscovery
from gpuallot.control.groups import GroupWatch
from gpuallot.control.metrics.collector import Decisions
from gpuallot.control.webhook.allocations import Allocations, NotAllocatedError
from gpuallot.control.webhook.claim_rules import Answer, ClaimRules
from gpuallot.control.webhook.kubelets import Kubelets
from gpuallot.control.webhook.limit_ranges import Ranges
from gpuallot.control.webhook.members import MemberRules
from gpuallot.control.webhook.neighbours import adapt_to_neighbours, correct_job
from gpuallot.control.webhook.patches import (
    Json,
    NodeLabels,
    demand_warnings,
    guard_env,
    route_demand,
    route_plain,
    template_warnings,
)
from gpuallot.control.webhook.platforms import adapt_demand
from gpuallot.control.webhook.room import gate_for_room
from gpuallot.dialects import BadDemandError
from gpuallot.dialects.ranges import UNBOUNDED
from gpuallot.dialects.unread import Offered
from gpuallot.model.claims import ResourceClaim
from gpuallot.model.config import Config
from gpuallot.model.finding import ABOUT, About
from gpuallot.model.pod import Pod
from gpuallot.model.tickets import Carrier
from gpuallot.scheduling.overflow import Overflow
from gpuallot.unstartable import refuse_unstartable


class _Request(msgspec.Struct, rename="camel"):
    uid: str
    object: Json
    namespace: str = ""
    old_object: Json | None = None
    dry_run: bool = False


_Rule: TypeAlias = Callable[[_Request], Awaitable[list[Json] | Answer]]


class _Review(msgspec.Struct):
    request: _Request


class _PodRules:
    """The rules for a new pod that asks for GPUs, and for what is written like one.

    `opted_out` says that its namespace has HAMi's label for pods that keep their scheduler.
    """

    def __init__(
        self,
        *,
        config: Config,
        kubelets: Kubelets,
        ranges: Ranges,
        node_labels: NodeLabels,
        about: Callable[[], About],
        offered: Offered,
    ) -> None:
        self._config = config
        self._kubelets = kubelets
        self._ranges = ranges
        self._node_labels = node_labels
        self._about = about
        self._offered = offered

    def patch(
        self, request: _Request, pod: Pod, *, carrier: Carrier, opted_out: bool
    ) -> list[Json]:
        """Raises BadDemandError for a pod that is refused."""
        raw, peers = request.object, self._config.peers
        is_probe = request.dry_run and ABOUT in pod.metadata.annotations
        patch = route_demand(
            raw,
            peers,
            opted_out=opted_out,
            node_labels=self._node_labels,
            carrier=carrier,
            suffix=secrets.token_hex(8),
            bounds=UNBOUNDED if is_probe else self._ranges.of(request.namespace),
        )
        labels = self._node_labels(pod.spec.node_name)
        patch += adapt_demand(raw, patch, peers, labels)
        patch += adapt_to_neighbours(raw, pod, patch, peers)
        refuse_unstartable(pod, request.namespace, self._config, opted_out, labels)
        if pod.spec.node_name:
            _refuse_leftovers(pod, self._kubelets)
        if is_probe:
            path = f"/metadata/annotations/{ABOUT.replace('/', '~1')}"
            value = msgspec.json.encode(self._about()).decode()
            patch.append({"op": "add", "path": path, "value": value})
        return patch

    async def patch_job(self, request: _Request) -> list[Json]:
        """For a Job that Kueue queues."""
        return correct_job(request.object, self._config.peers, self._ranges.of(request.namespace))

    def warnings(self, raw: Json, *, opted_out: bool = False) -> list[str]:
        if raw.get("kind", "Pod") != "Pod":
            return template_warnings(raw, self._config, self._offered)
        return demand_warnings(
            raw,
            self._config,
            opted_out=opted_out,
            node_labels=self._node_labels,
            offered=self._offered,
            bounds=self._ranges.of(raw.get("metadata", {}).get("namespace", "")),
        )


def routes(
    *,
    config: Config,
    claiming: DRADiscovery,
    allocations: Allocations,
    groups: GroupWatch,
    kubelets: Kubelets,
    ranges: Ranges,
    node_labels: NodeLabels,
    ready: asyncio.Event,
    about: Callable[[], About],
    decisions: Decisions,
    offered: Offered,
    overflow: Overflow,
) -> list[web.RouteDef]:
    """One route for each of the chart's webhooks.

    `ready` is set once control has read the cluster, which decides what a ticket is.
    """
    for_claims = ClaimRules(config, claiming, kubelets, node_labels)
    for_members = MemberRules(config.peers, groups, node_labels)
    for_pods = _PodRules(
        config=config,
        kubelets=kubelets,
        ranges=ranges,
        node_labels=node_labels,
        about=about,
        offered=lambda resource: offered(resource) or for_claims.is_served(resource),
    )

    async def demand(request: _Request, *, opted_out: bool = False) -> list[Json]:
        await ready.wait()
        carrier = kubelets.common if claiming.carries_tickets else Carrier.PLUGIN
        pod = msgspec.convert(request.object, Pod)
        patch = for_pods.patch(request, pod, carrier=carrier, opted_out=opted_out)
        patch += await for_members.patch(pod, patch, opted_out=opted_out)
        if not request.dry_run:
            patch += gate_for_room(pod, request.namespace, patch, overflow)
        return patch

    async def member(request: _Request) -> list[Json]:
        await ready.wait()
        return await for_members.patch(msgspec.convert(request.object, Pod))

    async def no_change(_request: _Request) -> list[Json]:
        return []

    async def guard(request: _Request) -> list[Json]:
        return guard_env(
            request.object, request.old_object, request.namespace, config.guard, config.peers
        )

    async def plain(request: _Request) -> list[Json]:
        return route_plain(request.object, request.namespace, config)

    async def own_claims(request: _Request, *, opted_out: bool = False) -> Answer:
        return await for_claims.own_claims(request.object, request.namespace, opted_out=opted_out)

    async def classes(request: _Request) -> list[Json]:
        await ready.wait()
        return for_claims.name_classes(request.object)

    async def admin_access(request: _Request) -> list[Json]:
        await ready.wait()
        return await for_claims.admin_access(request.object)

    route = partial(_route, decisions)
    return [
        route("/demand", demand, warn=for_pods.warnings),
        # A review doesn't carry its namespace's labels, so the API server chooses between paths.
        # Those that end in `-only` are for namespaces whose pods keep their own scheduler.
        route(
            "/demand-only",
            partial(demand, opted_out=True),
            warn=partial(for_pods.warnings, opted_out=True),
        ),
        route("/members", member),
        route("/advice", no_change, warn=for_pods.warnings),
        route("/kueue", for_pods.patch_job),
        route("/guard", guard),
        route("/route", plain),
        route("/claims", own_claims),
        route("/claims-only", partial(own_claims, opted_out=True)),
        route("/classes", classes),
        route("/admin-access", admin_access),
        route("/admin-access-other", admin_access),
        # The API server keeps a connection, and only by a new one can it come to the leader.
        route("/allocations", partial(_allocate, allocations), hangs_up=allocations.not_ready),
    ]


async def _allocate(allocations: Allocations, request: _Request) -> list[Json]:
    old, new = (msgspec.convert(o, ResourceClaim) for o in (request.old_object, request.object))
    try:
        better = await allocations.review(old, new, dry_run=request.dry_run)
    except NotAllocatedError as error:
        raise BadDemandError(f"claim {new.name}", str(error)) from error
    path = "/status/allocation/devices/results/{}/device"
    return [{"op": "replace", "path": path.format(n), "value": name} for n, name in better.items()]


def _refuse_leftovers(pod: Pod, kubelets: Kubelets) -> None:
    """The kubelet would fail the pod for good, whereas a controller tries a creation again."""
    leftovers = pod.resources_asked().intersection(kubelets.leftovers(pod.spec.node_name))
    if leftovers and not pod.is_mirror:
        raise BadDemandError(
            "spec.nodeName",
            f"that node's kubelet takes no pod with {min(leftovers)} until five minutes after the "
            "device plugin of that name has stopped; try again then",
        )


def _route(
    decisions: Decisions,
    path: str,
    make_patch: _Rule,
    *,
    warn: Callable[[Json], list[str]] = lambda _: [],
    hangs_up: Callable[[], object] = lambda: False,
) -> web.RouteDef:
    async def handle(http: web.Request) -> web.Response:
        try:
            request = msgspec.json.decode(await http.read(), type=_Review).request
            with decisions.seconds.labels(path[1:]).time():
                verdict = await _verdict(request, make_patch)
            if warnings := warn(request.object):
                verdict["warnings"] = warnings
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise web.HTTPBadRequest(text=f"not an AdmissionReview of a pod: {error}\n") from None
        review = {
            "apiVersion": "admission.k8s.io/v1",
            "kind": "AdmissionReview",
            "response": {"uid": request.uid, **verdict},
        }
        response = web.Response(body=msgspec.json.encode(review), content_type="application/json")
        if hangs_up():
            response.force_close()
        return response

    return web.post(path, handle)


async def _verdict(request: _Request, make_patch: _Rule) -> Json:
    try:
        answer = await make_patch(request)
    except BadDemandError as error:
        return {"allowed": False, "status": {"code": 400, "message": str(error)}}
    patch, warnings = answer if isinstance(answer, Answer) else Answer(answer)
    verdict: Json = {"allowed": True} | ({"warnings": warnings} if warnings else {})
    if not patch:
        return verdict
    encoded = base64.b64encode(msgspec.json.encode(patch)).decode()
    return verdict | {"patchType": "JSONPatch", "patch": encoded}
