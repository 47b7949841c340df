"""Keep a static pod's grant on its mirror, which can be deleted and comes back bare."""

import logging
from typing import Final

from gpuallot.agent.pods import NodePods
from gpuallot.cdi.store import SpecStore
from gpuallot.daemon import Changes
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.pods import annotate
from gpuallot.model import names

_log = logging.getLogger(__name__)

_RETRY_SECONDS: Final = 10.0


async def keep_mirrors_granted(
    client: Client, pods: NodePods, store: SpecStore, changes: Changes
) -> None:
    changed = changes.listen()
    while True:
        bare = [pod for pod in pods.by_uid.values() if pod.is_mirror and pod.grant_text is None]
        for pod in bare:
            for record in store.records(pod.kubelet_uid)[:1]:
                try:
                    await annotate(client, pod, names.GRANT, record.grant.to_text())
                except KubeError as error:
                    _log.warning("grant not restored pod=%s: %s", pod.full_name, error)
        await changed(_RETRY_SECONDS)
