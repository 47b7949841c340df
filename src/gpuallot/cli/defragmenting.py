"""Plan `defrag`'s moves here, or ask control for them and follow them to their end."""

import asyncio
import secrets
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import inf
from typing import Final

import msgspec

from gpuallot.cli.options import Target
from gpuallot.cli.terminal import connected, show
from gpuallot.cli.views import given_config
from gpuallot.control.consolidation.checks import plan_to_free_cards
from gpuallot.control.consolidation.mover import planned
from gpuallot.files.text import InputError
from gpuallot.kube import paths
from gpuallot.kube.client import Client, KubeError
from gpuallot.model import moves as stored
from gpuallot.model.moves import Answer, MoveRecord, Purpose, Record, Request
from gpuallot.model.objects import Lease
from gpuallot.model.text import printable
from gpuallot.scheduling.consolidation.moves import Scope
from gpuallot.scheduling.consolidation.rules import Rules
from gpuallot.scheduling.planning.planner import Planner
from gpuallot.scheduling.preemption import Preemption
from gpuallot.views import defrag
from gpuallot.views.lineup import Lineup
from gpuallot.views.reading import NOT_INSTALLED, Extra, Reader
from gpuallot.views.state import ClusterState
from gpuallot.views.times import read_duration

_LOOK_SECONDS: Final = 0.5
# Longer than a change of leader, and than a plan for a large cluster.
_ANSWER_SECONDS: Final = 120
_FOR_A_PLAN: Final = Extra.NODES, Extra.ALL_QUOTAS, Extra.EVERY_POD, Extra.BUDGETS, Extra.NAMESPACES


def show_defrag(target: Target, *, dry_run: bool, timeout: str) -> int:
    """`gpuallot defrag`. It gives the exit status: 1 where a card of the plan is not free."""
    if target.namespace is not None:
        raise InputError("defrag works on the whole cluster, so it takes no --namespace")
    seconds, given = read_duration(timeout, "--timeout"), given_config(target)
    if not 1 <= seconds <= stored.MAX_REQUEST_SECONDS:
        raise InputError("--timeout must be from 1s to 24h")

    async def run(client: Client) -> defrag.Report:
        async def read(*extras: Extra) -> ClusterState:
            reader = Reader(client, client.namespace, given)
            cluster = await reader.read(extras)
            if not reader.installed:
                raise KubeError(404, NOT_INSTALLED)
            if not cluster.sees_all:
                raise KubeError(403, "defrag needs to list all pods and GPUNodes; you may not")
            return cluster

        if dry_run:
            return await _rehearse(client, await read(*_FOR_A_PLAN))
        before = await read()
        answer, moves = await _Asker(client, before).ask(seconds)
        return defrag.report(await read() if moves else before, answer, moves, dry_run=False)

    try:
        report = connected(target, run)
    except KeyboardInterrupt:
        _tell("stopped; control evicts no more pods, and finishes the moves that it has begun")
        raise
    show(target, report, lambda _: defrag.lines(report))
    return 0 if dry_run or report.is_complete else 1


async def _rehearse(client: Client, cluster: ClusterState) -> defrag.Report:
    lineup = Lineup(cluster)
    cache, disruptions = lineup.cache, Preemption(lineup.cache, lineup.jobs)
    for budget in cluster.budgets:
        disruptions.on_budget(None, budget)
    if not cluster.namespaces:
        cluster.gaps.append("you may not list Namespaces, so what they opt in or out of is unknown")
    scope = Scope(
        cache=cache,
        planner=Planner(cache, disruptions),
        rules=Rules(cache=cache, disruptions=disruptions, on_demand=True, bound_by=inf),
        most_moves=stored.MOST_MOVES,
        shut=lineup.kept.nodes if lineup.kept else frozenset(),
    )
    freed = await plan_to_free_cards(client, scope, cluster.pods)
    moves = [planned(move, Purpose.REQUEST, until=0) for move in freed.moves]
    return defrag.report(cluster, Answer("", freed.spots(), freed.left_pods()), moves, dry_run=True)


class _Asker:
    """Writes one request on control's Lease, reads control's record there, and withdraws it."""

    def __init__(self, client: Client, cluster: ClusterState) -> None:
        if cluster.control is None or cluster.control_is_down:
            raise InputError("control makes the moves, and it isn't running; try `gpuallot doctor`")
        self._client = client
        self._namespace = cluster.control.metadata.namespace
        self._path = f"{paths.leases(self._namespace)}/{stored.LEASE}"
        self._id = secrets.token_hex(8)
        # By a pod's UID, what was last said of it.
        self._told: dict[str, str] = {}

    async def ask(self, seconds: float) -> tuple[Answer, list[MoveRecord]]:
        """Returns control's plan, and its moves as they stand at their end or at the timeout."""
        now = await self._client.server_time()
        request = Request(version=1, id=self._id, expires=now + seconds)
        await self._write(stored.as_text(request), now)
        try:
            return await self._follow(seconds)
        finally:
            # It expires by itself too.
            with suppress(KubeError, InputError):
                await self._write(None, inf)

    async def _write(self, text: str | None, now: float) -> None:
        """Set our request, or with None remove it. The version guards against another operator."""
        while True:
            lease = await self._lease()
            other = None
            with suppress(ValueError):
                other = stored.read_request(lease.metadata.annotations)
            if other and other.id != self._id:
                if text is None:
                    return
                if now < other.expires <= now + stored.MAX_REQUEST_SECONDS:
                    left = other.expires - now
                    raise InputError(f"another defrag is running, for {left:.0f} s more at most")
            version = lease.metadata.resource_version
            metadata = {"resourceVersion": version, "annotations": {stored.REQUEST: text}}
            try:
                await self._client.merge(self._path, {"metadata": metadata})
            except KubeError as error:
                if error.status == 403:
                    raise InputError(
                        f"you may not ask control to move pods: that takes the Role "
                        f"gpuallot-defragmenter of namespace {self._namespace}"
                    ) from None
                if error.status != 409:
                    raise
            else:
                return

    async def _lease(self) -> Lease:
        raw = await self._client.find(self._path)
        if raw is None:
            raise InputError(
                f"there is no Lease {stored.LEASE}; control is older than this command"
            )
        return msgspec.json.decode(raw, type=Lease)

    async def _record(self) -> Record:
        try:
            return stored.read_record((await self._lease()).metadata.annotations)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"this release can't read control's moves: {error}") from None

    async def _follow(self, seconds: float) -> tuple[Answer, list[MoveRecord]]:
        began = time.monotonic()
        while True:
            record, waited = stored.NO_RECORD, time.monotonic() - began
            try:
                record = await self._record()
            except KubeError as error:
                if error.refused or waited > seconds:
                    raise
                self._say("", f"the API server doesn't answer: {error}")
            if record.answer and record.answer.id == self._id:
                moves = [move for move in record.moves if move.purpose is Purpose.REQUEST]
                for uid, text in _progress(moves):
                    self._say(uid, text)
                if waited > seconds or all(move.is_over for move in moves):
                    return record.answer, moves
            elif record is not stored.NO_RECORD and waited > min(seconds, _ANSWER_SECONDS):
                raise InputError(f"control has not answered in {waited:.0f} s; nothing was moved")
            elif waited > seconds:
                raise InputError(f"control has not answered in {waited:.0f} s")
            await asyncio.sleep(_LOOK_SECONDS)

    def _say(self, uid: str, text: str) -> None:
        if self._told.get(uid) != text:
            self._told[uid] = text
            _tell(text)


def _progress(moves: Sequence[MoveRecord]) -> Iterator[tuple[str, str]]:
    for number, move in enumerate(moves, 1):
        yield move.uid, f"[{number}/{len(moves)}] {move.full_name}: {defrag.state_of(move)}"


def _tell(text: str) -> None:
    print(f"gpuallot: {printable(text)}", file=sys.stderr, flush=True)
