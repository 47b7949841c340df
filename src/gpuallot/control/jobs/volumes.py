"""Hold a plan against its members' volumes before it costs an eviction.

Otherwise that is left to kube-scheduler, which sees the members only once their victims have gone.
"""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Final

from gpuallot.kube.client import Client
from gpuallot.kube.volumes import Reach, reach_of, volume_claims_of
from gpuallot.model.node import Node
from gpuallot.model.pod import Affinity, NodeAffinity, NodeSelector, Pod, PodSpec, Toleration
from gpuallot.placement.hosts import refuse_node
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.planning.plan import Hindrance

_AT_ONCE: Final = 16


async def check_volumes(
    client: Client, members: Sequence[PodInfo], nodes: Mapping[str, Node]
) -> Hindrance | None:
    """Each member has its planned node. Raises KubeError."""
    claims: list[list[str]] = []
    for start in range(0, len(members), _AT_ONCE):
        some = members[start : start + _AT_ONCE]
        claims += await asyncio.gather(*(volume_claims_of(client, info.pod) for info in some))
    # By a claim's name. The members of a gang are in one namespace.
    beyond: dict[str, frozenset[str]] = {}
    for name in sorted(set().union(*claims)):
        reach = await reach_of(client, members[0].pod.namespace, name)
        if reach.problem:
            return Hindrance(reach.problem, {})
        beyond[name] = _beyond(reach, nodes)
    refused = {
        info.pod.uid: frozenset[str]().union(*map(beyond.__getitem__, names))
        for info, names in zip(members, claims, strict=True)
    }
    for info in members:
        if info.node in refused[info.pod.uid]:
            return Hindrance(f"a volume of pod {info.pod.name} doesn't reach {info.node}", refused)
    return None


def _beyond(reach: Reach, nodes: Mapping[str, Node]) -> frozenset[str]:
    if reach.nodes is None:
        return frozenset()
    probe = _pod_for(reach.nodes)
    return frozenset(name for name, node in nodes.items() if refuse_node(probe, node))


def _pod_for(required: NodeSelector) -> Pod:
    affinity = Affinity(NodeAffinity(required))
    return Pod(PodSpec(affinity=affinity, tolerations=(Toleration(operator="Exists"),)))
