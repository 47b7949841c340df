"""Read the claims that a waiting job's pods bring, so that its plan has cards for them too."""

import asyncio
import logging
from typing import Final

from gpuallot.control.scheduler.claim_checks import ClaimChecker
from gpuallot.daemon import Changes, reconcile
from gpuallot.dialects.claims import with_claims
from gpuallot.kube.client import KubeError
from gpuallot.model.claims import has_own_claims, lacks_claim_names, own_claims
from gpuallot.model.demand import PodDemand
from gpuallot.model.pod import Pod
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.job import Job
from gpuallot.scheduling.jobs import Jobs
from gpuallot.scheduling.planning.channels import Channels

_log = logging.getLogger(__name__)

_NO_DEMAND: Final = PodDemand(containers={}, stages=((),))
_AT_ONCE: Final = 16
# No watch of ours shows a claim that is not allocated.
_RETRY_SECONDS: Final = 2.0


class OwnClaims:
    """Tells the jobs what each waiting pod's limits and claims ask together."""

    def __init__(
        self, *, cache: Cache, jobs: Jobs, checker: ClaimChecker, channels: Channels, news: Changes
    ) -> None:
        self._cache = cache
        self._jobs = jobs
        self._checker = checker
        self._channels = channels
        self._news = news
        self._asked = asyncio.Event()
        # By UID: the pods whose claims are known, and why others' are not.
        self._read: set[str] = set()
        self._lacks: dict[str, str] = {}
        # By key, the jobs that have some of the latter, as they were when that was noticed.
        self._wanted: dict[str, Job] = {}

    def on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if old and old.spec.resource_claims and (new is None or new.spec.node_name):
            self._read.discard(old.uid)
            self._lacks.pop(old.uid, None)

    def lack(self, job: Job) -> str:
        """Why the job can't be planned yet, or "". It asks for what is missing."""
        unread = self._unread(job)
        if not unread:
            return ""
        if self._wanted.get(job.key) is not job:
            self._wanted[job.key] = job
            self._asked.set()
        lacks = (self._lacks[pod.uid] for pod in unread if pod.uid in self._lacks)
        return next(lacks, "its claims have not been read yet")

    def forget(self) -> None:
        """Another leader may have left claims allocated since they were read."""
        self._read.clear()

    async def run(self) -> None:
        await reconcile(self._read_wanted, on=self._asked)

    def _unread(self, job: Job) -> list[Pod]:
        pods = (info.pod for info in job.waiting)
        return [pod for pod in pods if pod.uid not in self._read and has_own_claims(pod)]

    async def _read_wanted(self) -> float | None:
        for key in list(self._wanted):
            job = self._jobs.get(key)
            unread = self._unread(job) if job else []
            # A claim that members share has its cards once.
            pods = [info.pod for info in job.waiting] if job else []
            first = {name: pod.uid for pod in reversed(pods) for name in own_claims(pod)}
            for start in range(0, len(unread), _AT_ONCE):
                some = unread[start : start + _AT_ONCE]
                await asyncio.gather(*(self._read_one(pod, first) for pod in some))
            if all(pod.uid in self._read for pod in unread):
                del self._wanted[key]
                self._jobs.touch(key)
                self._news.notify()
        return _RETRY_SECONDS if self._wanted else None

    async def _read_one(self, pod: Pod, first_users: dict[str, str]) -> None:
        if lacks_claim_names(pod):
            self._note(pod, f"Kubernetes has not made the claims of pod {pod.name} yet")
            return
        try:
            claims = await self._checker.claims_of(pod)
            # An attempt that a change of leader cut short leaves them allocated.
            if any(claim.cards for claim in claims) and await self._checker.deallocate(pod):
                claims = await self._checker.claims_of(pod)
        except KubeError as error:
            _log.warning("claims not read pod=%s: %s", pod.full_name, error)
            self._note(pod, f"the claims of pod {pod.name} can't be read: {error}")
            return
        if missing := set(own_claims(pod)).difference(claim.name for claim in claims):
            self._note(pod, f"the claim {min(missing)} of pod {pod.name} doesn't exist")
        elif self._jobs.key_of(pod.uid):
            limits = self._cache.read(pod).demand or _NO_DEMAND
            together = with_claims(limits, (c for c in claims if first_users[c.name] == pod.uid))
            self._channels.learn(pod, claims)
            if together is not limits:
                self._jobs.on_claims(pod, together)
            self._read.add(pod.uid)
            self._lacks.pop(pod.uid, None)

    def _note(self, pod: Pod, lack: str) -> None:
        if self._jobs.key_of(pod.uid):
            self._lacks[pod.uid] = lack
