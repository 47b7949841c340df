"""The warnings that the webhook and `plan` both give about a new pod."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Final

from gpuallot.dialects import BadDemandError, read_demand
from gpuallot.dialects.classes import with_plain_names
from gpuallot.dialects.devices import unadvertised
from gpuallot.dialects.gangs.admission import gang_warnings
from gpuallot.dialects.injector import stray_keys
from gpuallot.dialects.nvidia import holds_replicas
from gpuallot.dialects.routing import opts_out, takes_over
from gpuallot.dialects.terms import Environments, remarks, with_terms
from gpuallot.dialects.unread import ASK, Offered, unread
from gpuallot.model import names
from gpuallot.model.claims import has_own_claims
from gpuallot.model.config import Config, Visibility
from gpuallot.model.demand import PodDemand
from gpuallot.model.peers import PeersConfig
from gpuallot.model.pod import Pod
from gpuallot.model.text import quoted

# Values of NVIDIA's variable that name no card.
NO_CARDS: Final = ("", "void", "none")


def advice(pod: Pod, config: Config, offered: Offered, env: Environments) -> Iterator[str]:
    """A warning for each thing in a new pod that won't work as its writer may expect.

    None is a refusal: a later webhook may yet add the container that an annotation names.
    """
    yield from stray_keys(pod)
    yield from gang_warnings(pod, config.peers)
    # A bad demand is refused, in words of its own.
    asks = True
    with suppress(BadDemandError):
        pod = with_plain_names(pod, config.claims)
        termed = with_terms(pod, config.peers, env)
        demand = read_demand(termed)
        asks = demand is not None or has_own_claims(pod)
        if demand:
            yield from remarks(termed, demand, env)
        guard = config.guard
        if guard.visibility is not Visibility.ALL and pod.namespace not in guard.exempt_namespaces:
            yield from _by_variable(pod, demand.containers if demand else (), env)
    yield from unread(pod, asks, config.peers.resource_names, offered)


def scheduler_advice(
    pod: Pod, demand: PodDemand, peers: PeersConfig, opted_out: bool = False
) -> Iterator[str]:
    """A warning if the pod stays with a scheduler that may never place it."""
    if pod.spec.node_name or takes_over(pod, peers, opted_out):
        return
    if missing := unadvertised(pod, demand):
        opted = opted_out or opts_out(pod)
        fix = "remove the label hami.io/webhook" if opted else "list it in peers.schedulerNames"
        yield (
            f"scheduler {quoted(pod.spec.scheduler_name)} may wait for {min(missing)}, which "
            f"gpuallot's nodes don't advertise; {fix}"
        )


def _by_variable(pod: Pod, holders: Collection[str], env: Environments) -> Iterator[str]:
    for _, _, container in pod.containers():
        name = container.name
        has_cards = name in holders or container.resources.claims or holds_replicas(container)
        if not has_cards and env.get(name, {}).get(names.VISIBLE_DEVICES, "") not in NO_CARDS:
            yield f"container {quoted(name)}: {names.VISIBLE_DEVICES} grants no card; {ASK}"
