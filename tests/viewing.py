"""Clusters as the views read them."""

from datetime import UTC, datetime

import msgspec

from builders import GRANT, grant_text, pod, share, uuid
from gpuallot.model.config import Config
from gpuallot.model.pod import Pod
from gpuallot.model.report import GPUReport
from gpuallot.model.tally import ContainerTally, PodTally
from gpuallot.views.state import ClusterState, Lease

NOW = datetime(2030, 1, 1, tzinfo=UTC)
A_MINUTE_AGO = "2029-12-31T23:59:00Z"


def resident(name, node, *cards, phase="Running", metadata=None, **fields):
    annotations = {GRANT: grant_text(main=cards)}
    manifest = pod(name, share(*cards[0][1:2]), annotations=annotations, nodeName=node, **fields)
    manifest["metadata"] |= {"uid": name} | (metadata or {})
    return msgspec.convert(manifest | {"status": {"phase": phase}}, Pod)


def named(kind, name, **fields):
    return msgspec.convert({"metadata": {"name": name}, **fields}, kind)


def cluster(gpu_nodes, pods=(), **more):
    return ClusterState(
        NOW.timestamp(), list(gpu_nodes), list(pods), **{"settings": Config()} | more
    )


def used(node, *containers, findings=(), pods=()):
    card = {
        "uuid": uuid(0),
        "memoryMiB": sum(c["memoryMiB"] or 0 for c in containers),
        "compute": 30,
    }
    card["containers"] = [{"namespace": "default", "container": "main"} | c for c in containers]
    spec = {"cards": [card], "findings": msgspec.to_builtins(findings)}
    spec["pods"] = msgspec.to_builtins(pods)
    return named(GPUReport, node, spec=spec)


def tally(pod, *, idle=0, age=0, held=250_000, **container):
    """What the node has counted for a resident, `age` seconds ago."""
    own = {"model": "NVIDIA A100", "card_mib": 16384, "granted_mib": 4096} | container
    return PodTally(
        uid=pod,
        namespace="default",
        name=pod,
        started_at=0,
        counted_at=NOW.timestamp() - age,
        held={"NVIDIA A100": held},
        idle_seconds=idle,
        containers={"main": ContainerTally(**own)},
    )


def lease(node, written):
    """Of a node whose clock is a day slow."""
    metadata = {"name": node, "managedFields": [{"time": written}]}
    spec = {"renewTime": "2029-12-31T00:00:00Z", "leaseDurationSeconds": 15}
    return named(Lease, node, metadata=metadata, spec=spec)


def text_of(lines):
    """On one line, so that words can be found wherever they were wrapped."""
    return " ".join(word for line in lines for word in line.plain.split())


def tab_in_bash(*lines):
    """A script that prints, for each of these starts of a command line, what Tab would offer."""
    asks = "".join(f"tab gpuallot {line}\n" for line in lines)
    return f"""
        source <(gpuallot completion bash)
        function=$(complete -p gpuallot | sed -E 's/.*-F ([^ ]+).*/\\1/')
        tab() {{
          COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)) COMP_LINE="$*" COMPREPLY=()
          COMP_POINT=${{#COMP_LINE}}
          $function gpuallot "${{@: -1}}" "${{@: -2:1}}"
          echo "${{COMPREPLY[@]}}"
        }}
        {asks}
    """
