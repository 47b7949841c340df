"""Keep the names of a pod's claims in its status.

The claim controller of Kubernetes 1.34 applies only the names that it has just found. Once its
cache has lagged for a pod of several claims, each write drops what the last one added, for ever,
and neither scheduler nor kubelet takes the pod. An apply leaves alone what has a second owner.
"""

import asyncio
import logging
from typing import Final

from gpuallot.daemon import Changes
from gpuallot.kube.claims import own_names
from gpuallot.kube.client import Client, KubeError
from gpuallot.model import names
from gpuallot.model.pod import Pod

_log = logging.getLogger(__name__)

_RETRY_SECONDS: Final = 1.0
_AT_A_TIME: Final = 16


class Steadier:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._changes = Changes()
        # By pod UID, until it is bound: every name that its status has had, by entry.
        self._seen: dict[str, dict[str, str]] = {}
        # The pods of which all names are known, and not yet ours too.
        self.due: dict[str, tuple[Pod, dict[str, str]]] = {}

    def see_pod(self, old: Pod | None, new: Pod | None) -> None:
        if new and not new.spec.node_name and new.spec.scheduler_name == names.SCHEDULER:
            if (wanted := sum(bool(e.template_name) for e in new.spec.resource_claims)) < 2:
                return
            known = self._seen.get(new.uid, {})
            listed = new.status.resource_claim_statuses
            self._seen[new.uid] = now = known | {e.name: n for e in listed if (n := e.claim_name)}
            if len(now) == wanted and now != known:
                self.due[new.uid] = new, now
                self._changes.notify()
        elif old:
            self._seen.pop(old.uid, None)
            # One that is bound stays due: the controller's write may still be on its way.
            if new is None:
                self.due.pop(old.uid, None)

    async def run(self) -> None:
        changed = self._changes.listen()
        # What a follower has gathered of bound pods, the leader of the time has written.
        self.due = {uid: each for uid, each in self.due.items() if uid in self._seen}
        while True:
            if not self.due:
                await changed(None)
            elif not all(await asyncio.gather(*map(self._own, list(self.due)[:_AT_A_TIME]))):
                await asyncio.sleep(_RETRY_SECONDS)

    async def _own(self, uid: str) -> bool:
        """False if it has to be tried again."""
        if (each := self.due.get(uid)) is None:
            return True
        try:
            await own_names(self._client, *each)
        except KubeError as error:
            _log.warning("claims' names not kept pod=%s: %s", each[0].full_name, error)
            if not error.refused or error.status == 429:
                return False
        if self.due.get(uid) is each:
            del self.due[uid]
        return True
