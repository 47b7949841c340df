"""A namespace's quota, read afresh, for a pod that didn't come through our scheduler."""

from gpuallot.kube import paths
from gpuallot.kube.client import Client
from gpuallot.kube.informer import Informer
from gpuallot.model.ledger import Holding
from gpuallot.model.pod import Pod
from gpuallot.model.quota import ResourceQuota
from gpuallot.placement.quota import Account, Allowance, allowances, charged, limits_gpus


async def read_allowances(client: Client, pod: Pod) -> list[Allowance]:
    """Pods are listed only where there is a GPU quota. Raises KubeError."""
    namespace = pod.namespace
    quotas = Informer(
        client, paths.quotas(namespace), ResourceQuota, lambda *_: None, {}, limits_gpus
    )
    await quotas.read()
    if not quotas.items:
        return []
    pods = Informer(
        *(client, paths.pods(namespace), Pod, lambda *_: None),
        *({"fieldSelector": paths.UNFINISHED}, lambda other: other.uid != pod.uid),
    )
    await pods.read()
    holders = [(other, held) for other in pods.items.values() if (held := Holding.of_pod(other))]
    return allowances(pod, charged(map(Account, quotas.items.values()), holders))
