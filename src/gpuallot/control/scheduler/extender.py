"""kube-scheduler's questions: which nodes, in what order, whose eviction would help, and bind."""

import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from http import HTTPStatus
from typing import Any, Final, NamedTuple, TypeVar

import msgspec

from gpuallot.control.jobs.barrier import NoSeatError
from gpuallot.control.jobs.service import JobService
from gpuallot.control.jobs.singles import Shut
from gpuallot.control.leader import Leadership
from gpuallot.control.metrics.collector import Decisions
from gpuallot.control.scheduler.binder import Binder, Choice, NotBoundError
from gpuallot.control.scheduler.claim_checks import ClaimChecker
from gpuallot.control.scheduler.places import Places
from gpuallot.control.scheduler.preemptor import Preemptor, Proposal
from gpuallot.control.webhook.kubelets import Kubelets
from gpuallot.daemon import Changes, reconcile
from gpuallot.dialects import BadDemandError, demand_or_none
from gpuallot.http_server import Call, Reply
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.pods import get_pod
from gpuallot.model.claims import has_own_claims, lacks_claim_names
from gpuallot.model.demand import PodDemand, Policy
from gpuallot.model.pod import Pod
from gpuallot.placement.nodes import Offer
from gpuallot.placement.ranking import Ranking
from gpuallot.placement.refusal import reasons_by_node
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.preferences import Preferences
from gpuallot.scheduling.waiting import TooSmall, Waiting

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

_NAMES: Final = msgspec.json.Decoder(list[str])

_TOP_SCORE: Final = 10
# By rank. The best stands alone, so that the pod goes where its room is held. Each lower score has
# twice the nodes, so that among those which a pod's own affinities favour, ours still tell.
_SCORES: Final = tuple(_TOP_SCORE - rank.bit_length() for rank in range(256))
# A list of at least this part of the fleet is searched for this many of the fleet's best nodes.
_MOST_NODES: Final = 0.75
_LOOKED_FOR: Final = 16
# From a filter to its bind. A pod that takes longer, as one with new volumes may, takes its chance.
_EXPECTED_SECONDS: Final = 3.0
# The scheduler first writes each claim twice, and in a burst those writes wait for its rate limit.
_EXPECTED_WITH_CLAIMS_SECONDS: Final = 15.0


class _Candidates(msgspec.Struct):
    pod: Pod = msgspec.field(name="Pod")
    # Left as it came: prioritize is asked about the list that filter has just answered with.
    nodes: msgspec.Raw = msgspec.field(name="NodeNames")


class _Score(msgspec.Struct, gc=False):
    Host: str
    Score: int


class _Shortlist(NamedTuple):
    fitting: list[str]
    scores: list[_Score]
    # Only for a pod that no node takes.
    reasons: dict[str, str]


class _Victim(msgspec.Struct):
    UID: str


class _Victims(msgspec.Struct):
    Pods: list[_Victim] | None
    NumPDBViolations: int = 0


class _Preemption(msgspec.Struct):
    pod: Pod = msgspec.field(name="Pod")
    victims: dict[str, _Victims] = msgspec.field(name="NodeNameToMetaVictims")


class _BindRequest(msgspec.Struct):
    name: str = msgspec.field(name="PodName")
    namespace: str = msgspec.field(name="PodNamespace")
    uid: str = msgspec.field(name="PodUID")
    node: str = msgspec.field(name="Node")


class Extender:
    """Answers kube-scheduler over HTTP."""

    def __init__(
        self,
        *,
        client: Client,
        cache: Cache,
        waiting: Waiting,
        pods: Mapping[str, Pod],
        kubelets: Kubelets,
        preferences: Preferences,
        binder: Binder,
        claim_checker: ClaimChecker,
        preemptor: Preemptor,
        jobs: JobService,
        places: Places,
        leadership: Leadership,
        not_ready: Callable[[], str | None],
        decisions: Decisions,
        changes: Changes,
    ) -> None:
        self._client = client
        self._cache = cache
        self._waiting = waiting
        self._pods = pods
        self._kubelets = kubelets
        self._preferences = preferences
        self._binder = binder
        self._claim_checker = claim_checker
        self._preemptor = preemptor
        self._barrier = jobs.barrier
        self._singles = jobs.singles
        self._launcher = jobs.launcher
        self._places = places
        self._leadership = leadership
        self._not_ready = not_ready
        self._decisions = decisions
        self._changes = changes
        self._filtered: tuple[str, msgspec.Raw, list[_Score]] = "", msgspec.Raw(), []

    def calls(self) -> dict[str, Call]:
        return {
            "POST /filter": self._call(_Candidates, self._filter, step="filter"),
            # The scheduler's filter: the same, but with the best node alone where that is safe.
            "POST /choose": self._call(_Candidates, self._choose, step="filter"),
            "POST /prioritize": self._call(_Candidates, self._prioritize, step="prioritize"),
            "POST /preempt": self._call(_Preemption, self._preempt, step="preempt"),
            "POST /bind": self._call(_BindRequest, self._bind, step="bind"),
        }

    def _call(self, kind: type[_T], answer: Callable[[_T], Awaitable[Any]], *, step: str) -> Call:
        decoder = msgspec.json.Decoder(kind)
        seconds = self._decisions.seconds.labels(step)

        async def handle(body: bytes) -> Reply:
            try:
                arguments = decoder.decode(body)
                await self._leadership.await_lead()
                # Half a cache would overbook. On an error the scheduler tries again by itself.
                problem, began = self._not_ready(), time.perf_counter()
                reply = {"Error": f"gpuallot: {problem}"} if problem else await answer(arguments)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                return Reply.text(HTTPStatus.BAD_REQUEST, f"not an extender request: {error}")
            seconds.observe(time.perf_counter() - began)
            # kube-scheduler takes our reasons for a printf format when it posts them as events.
            # Nothing else in a reply can hold this sign.
            return Reply(msgspec.json.encode(reply).replace(b"%", b" percent"))

        return handle

    async def _choose(self, candidates: _Candidates) -> dict[str, Any]:
        """Answer with the best node alone, unless the scheduler's scores might favour another."""
        pod = candidates.pod
        self._launcher.asked_at = time.monotonic()
        if answer := await self._as_planned(candidates):
            return answer
        shut = await self._singles.shut_to(pod)
        if node := self._best_of_fleet(pod, bytes(candidates.nodes), shut):
            return {"NodeNames": [node]}
        return await self._filter_single(candidates, shut, narrow=True)

    async def _filter(self, candidates: _Candidates, *, narrow: bool = False) -> dict[str, Any]:
        """Answer with the nodes that fit, or why none does, and hold room on the best."""
        if answer := await self._as_planned(candidates):
            return answer
        shut = await self._singles.shut_to(candidates.pod)
        return await self._filter_single(candidates, shut, narrow=narrow)

    async def _as_planned(self, candidates: _Candidates) -> dict[str, Any] | None:
        """Answer for a pod whose node has been chosen already. None for any other."""
        if self._barrier.holds_back(candidates.pod):
            return await self._pin(candidates)
        return self._to_its_place(candidates) if self._places else None

    def _to_its_place(self, candidates: _Candidates) -> dict[str, Any] | None:
        """Answer for the replacement of a moved pod with the place that is held for it."""
        pod = candidates.pod
        if not self._places.may_replace(pod):
            return None
        nodes = _NAMES.decode(candidates.nodes)
        too_old = self._kubelets.too_old(pod, nodes)
        steer = self._places.steer(pod, [node for node in nodes if node not in too_old])
        if steer is None:
            return None
        return {"NodeNames": [steer.node]} if steer.node else _refusal(nodes, steer.why)

    async def _pin(self, candidates: _Candidates) -> dict[str, Any]:
        """Answer for a member of a gang with the node of its plan."""
        pod, listed = candidates.pod, bytes(candidates.nodes)
        try:
            nodes = [self._barrier.planned_node(pod)]
            if msgspec.json.encode(nodes[0]) not in listed or self._kubelets.too_old(pod, nodes):
                nodes = _NAMES.decode(listed)
                too_old = self._kubelets.too_old(pod, nodes)
                nodes = [node for node in nodes if node not in too_old]
            return {"NodeNames": [self._barrier.pin(pod, nodes)]}
        except NoSeatError as error:
            nodes, why = _NAMES.decode(listed), str(error)
        # A bind that never reached us leaves the pod's claims on one node.
        if len(nodes) == 1:
            await self._binder.give_claims_back(pod)
        return _refusal(nodes, why)

    def _best_of_fleet(self, pod: Pod, listed: bytes, shut: Shut | None) -> str | None:
        """Hold the best of the `listed` nodes without decoding them, or leave that to `_filter`.

        The stock filters let most nodes through for most pods. The best of all nodes, if it is in
        the list, is also the best of the list.
        """
        cache = self._cache
        demand = cache.read(pod).demand
        if not demand or has_own_claims(pod) or cache.is_placed(pod.uid):
            return None
        if (shut and shut.nodes is None) or self._preferences.sway(pod):
            return None
        # The scheduler lists zones in turn, so its order must break ties. Names sort by zone.
        if demand.policy is Policy.SPREAD:
            return None
        # The names are about as long as the first.
        count = len(listed) / (listed.find(b",") + 1 or len(listed))
        if count < _MOST_NODES * cache.count_nodes():
            return None
        ranking = cache.rank_all(pod, demand)
        for few in (1, _LOOKED_FOR):
            for node in ranking.best(few):
                if msgspec.json.encode(node) not in listed or (shut and shut.has(node)):
                    continue
                if self._has_drawback(pod, node):
                    return None
                self._hold(pod, demand, node)
                return node
        return None

    def _has_drawback(self, pod: Pod, node: str) -> bool:
        """Whether `_filter` might pass the node over, or offer others beside it."""
        kubelets = self._kubelets
        if kubelets.too_old(pod, [node]) or not kubelets.without_plugin(pod, [node]):
            return True
        return self._preferences.shuns(node)

    def _hold(self, pod: Pod, demand: PodDemand, node: str) -> None:
        """The next pod's filter comes before this one's bind, and would want the same cards."""
        offer = self._cache.offer(pod, demand, node)
        if pod.uid and isinstance(offer, Offer):
            wait = _EXPECTED_WITH_CLAIMS_SECONDS if has_own_claims(pod) else _EXPECTED_SECONDS
            self._cache.hold(pod, offer, time.monotonic() + wait)

    async def _filter_single(
        self, candidates: _Candidates, shut: Shut | None, *, narrow: bool
    ) -> dict[str, Any]:
        pod, nodes = candidates.pod, _NAMES.decode(candidates.nodes)
        if closed := await self._claim_checker.closed_to(pod, nodes):
            self._filtered = "", candidates.nodes, []
            return _refusal(nodes, closed)
        too_small = await self._claim_checker.too_small(pod, nodes)
        try:
            fitting, scores, reasons = self._shortlist(pod, nodes, too_small, shut, narrow=narrow)
            if shut and not fitting:
                reasons = dict.fromkeys(nodes, shut.why) | reasons
            if too_small and not fitting:
                reasons |= reasons_by_node(too_small.refusals)
        except BadDemandError as error:
            fitting, scores, reasons = [], [], dict.fromkeys(nodes, str(error))
        if not fitting:
            self._singles.refused(pod, nodes)
        # A bind that never reached us, as at a failover, leaves the pod's claims on one node too.
        may_be_tied = len(nodes) == 1 and not fitting and not pod.turned_down
        if (
            may_be_tied
            and self._cache.count_nodes() > 1
            and await self._claim_checker.deallocate(pod)
        ):
            self._waiting.untried(pod.uid)
            return {
                "Error": f"gpuallot: {nodes[0]} no longer fits; the scheduler will choose again"
            }
        passed = candidates.nodes
        if len(fitting) < len(nodes):
            passed = msgspec.Raw(msgspec.json.encode(fitting))
        self._filtered = pod.uid, passed, scores
        # Unresolvable, since stock preemption can't see cards and would search in vain. But the
        # scheduler drops the nomination of such a node, and with it the CPU and RAM held there.
        nominated, soon = pod.status.nominated_node_name, {}
        if nominated in reasons and self._cache.held(pod.uid):
            soon[nominated] = reasons.pop(nominated)
        return {"NodeNames": passed, "FailedNodes": soon, "FailedAndUnresolvableNodes": reasons}

    def _shortlist(
        self,
        pod: Pod,
        nodes: list[str],
        too_small: TooSmall | None,
        shut: Shut | None,
        *,
        narrow: bool,
    ) -> _Shortlist:
        cache, demand = self._cache, self._cache.demand_of(pod)
        passed_over = {*(too_small.refusals if too_small else ()), *((shut and shut.nodes) or ())}
        if passed_over:
            nodes = [node for node in nodes if node not in passed_over]
        if demand and cache.is_placed(pod.uid):
            decision = cache.decide(pod, demand, nodes)
            booked = [offer.node for offer in decision.offers]
            return _Shortlist(booked, [], {} if booked else reasons_by_node(decision.refusals))
        if not demand:
            nodes = self._claim_checker.untried(pod, nodes)
        if too_old := self._kubelets.too_old(pod, nodes):
            nodes = [node for node in nodes if node not in too_old]
        preferred = self._kubelets.without_plugin(pod, nodes)
        ranking = cache.rank(pod, demand, preferred)
        if len(preferred) < len(nodes) and not ranking.best():
            ranking = cache.rank(pod, demand, nodes)
        wants_one = narrow and not self._preferences.sway(pod)
        best = ranking.best(1 if wants_one else len(_SCORES))
        if demand and (not best or (shut and shut.nodes is None)):
            self._waiting.tried(pod.uid, nodes, too_small)
            self._changes.notify()
            reasons = {} if best else ranking.reasons(partial(cache.offer, pod, demand))
            return _Shortlist([], [], reasons | too_old)
        if demand:
            self._hold(pod, demand, best[0])
        if demand and wants_one and not self._preferences.shuns(best[0]):
            return _Shortlist(best, [], {})
        best = ranking.best(len(_SCORES)) if wants_one else best
        few = self._contenders(pod, best, ranking) if demand and narrow else None
        return few or _all_that_fit(nodes, best, ranking, has_gpus=demand is not None)

    def _contenders(self, pod: Pod, best: list[str], ranking: Ranking) -> _Shortlist | None:
        """The few nodes that could win, with the scores that they would have had among all."""
        few = self._preferences.contenders(pod, best + ranking.fitting())
        if few is None:
            return None
        scores = dict(zip(best, _SCORES, strict=False))
        return _Shortlist(few, [_Score(node, scores[node]) for node in few if node in scores], {})

    async def _prioritize(self, candidates: _Candidates) -> list[_Score]:
        uid, nodes, _ = self._filtered
        if not uid or (uid, nodes) != (candidates.pod.uid, candidates.nodes):
            await self._filter(candidates)
        return self._filtered[2]

    async def _preempt(self, proposal: _Preemption) -> dict[str, Any]:
        """Stock preemption can't see cards, so veto the evictions that would free no usable one."""
        pod, demand = proposal.pod, demand_or_none(proposal.pod, self._cache.policy)
        proposed = {
            node: Proposal([victim.UID for victim in victims.Pods or ()], victims.NumPDBViolations)
            for node, victims in proposal.victims.items()
        }
        useful = {
            node: _Victims(list(map(_Victim, uids)), proposed[node].broken_budgets)
            for node, uids in (await self._preemptor.amend(pod, demand, proposed)).items()
        }
        return {"NodeNameToMetaVictims": useful}

    async def _bind(self, request: _BindRequest) -> dict[str, str]:
        try:
            pod = self._pods.get(request.uid)
            if pod is None or lacks_claim_names(pod):
                pod = await get_pod(self._client, request.namespace, request.name, request.uid)
            if pod is None or pod.spec.node_name:
                raise NotBoundError("the pod is already bound" if pod else "the pod is gone")
            binder = self._barrier if self._barrier.holds_back(pod) else self._binder
            await binder.bind(Choice(pod, request.node))
        except (NotBoundError, KubeError, BadDemandError) as error:
            # A pod that was deleted or bound meanwhile is no failure of ours.
            failed = isinstance(error, KubeError) and error.status not in (404, 409)
            self._decisions.bindings.labels("failed" if failed else "refused").inc()
            _log.info("not bound pod=%s/%s: %s", request.namespace, request.name, error)
            return {"Error": f"gpuallot: {error}"}
        self._decisions.bindings.labels("bound").inc()
        return {"Error": ""}

    async def keep_releasing(self) -> None:
        """Free the holds that have lapsed: the scheduler never says that it has given up."""
        await reconcile(self._release_lapsed, every=_EXPECTED_SECONDS / 3)

    async def _release_lapsed(self) -> None:
        now = time.monotonic()
        for uid, hold in list(self._cache.reservations.items()):
            if hold.until < now and self._cache.held(uid):
                self._cache.release(uid)
                self._changes.notify()


def _refusal(nodes: list[str], why: str) -> dict[str, Any]:
    return {"NodeNames": [], "FailedAndUnresolvableNodes": dict.fromkeys(nodes, why)}


def _all_that_fit(
    nodes: list[str], best: list[str], ranking: Ranking, *, has_gpus: bool
) -> _Shortlist:
    # A pod without GPUs strands nothing on a node without cards, so those are all as good.
    plain = [] if has_gpus else ranking.without_cards()
    scores = [_Score(node, _TOP_SCORE) for node in plain] or list(map(_Score, best, _SCORES))
    all_fit = ranking.names is nodes and ranking.fits.all()
    return _Shortlist(nodes if all_fit else ranking.fitting(), scores, {})
