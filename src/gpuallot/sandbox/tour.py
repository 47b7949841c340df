"""The tour: the examples on the real cluster. Everything shown is read back from it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final

import msgspec
from rich.console import Console
from rich.table import Table

from gpuallot.files.manifests import read_objects
from gpuallot.model import names
from gpuallot.model.cards import Decider, GPUNode, GPUNodeSpec
from gpuallot.model.grant import read_grant
from gpuallot.model.nvidia import devices_of
from gpuallot.model.text import printable
from gpuallot.model.tickets import TICKET_GATE
from gpuallot.sandbox import examples
from gpuallot.sandbox.gpudirect import tour_lines
from gpuallot.sandbox.images import BUSYBOX
from gpuallot.sandbox.mounts import private_folder
from gpuallot.sandbox.settings import NODE
from gpuallot.sandbox.shell import get, run, until

_CUDA: Final = Path("/usr/local/cuda-10.1")
_GANG: Final = "ddp"
_GANG_SIZE: Final = 2

_console = Console(markup=False, highlight=False, emoji=False)


def run_tour() -> None:
    cards = get("gpunode", NODE)["spec"]["cards"]
    _heading(f"{NODE} runs a real kubelet and containerd, with these simulated cards")
    rows = [[f"/dev/nvidia{c['minor']}", c["model"], f"{c['memoryMiB']} MiB"] for c in cards]
    _table(["device", "model", "memory"], rows)
    indices = {card["uuid"]: index for index, card in enumerate(cards)}
    node = msgspec.convert(get("gpunode", NODE), GPUNode).spec
    if node.decider is Decider.KUBELET:
        _agent_alone(node, indices)
        _no_request()
    else:
        _shares(indices)
        _no_request()
        _memory_limit()
        _gang(node, indices)
        _heading("5. GPUDirect without hostNetwork or privilege (examples/gpudirect.yaml)")
        for line in tour_lines():
            _console.print(printable(line))
    _console.print("\nTo look around yourself: gpuallot demo -- bash")


def _agent_alone(node: GPUNodeSpec, indices: dict[str, int]) -> None:
    _heading("1. The agent alone, in place of NVIDIA's device plugin")
    _console.print("No webhook or scheduler of ours runs. The kubelet decides among these:")
    offered = devices_of(node)
    _table(["resource", "devices"], [[name, str(len(ids))] for name, ids in offered.items()])
    resource = next(iter(offered))
    _console.print(f"\nThree pods each ask for {resource}: 1.")
    main = {"name": "main", "image": BUSYBOX, "resources": {"limits": {resource: 1}}}
    pods = []
    for name in ("one", "two", "three"):
        body = {"metadata": {"name": name}, "spec": {"containers": [main]}}
        pods.append(_create_pod({"apiVersion": "v1", "kind": "Pod", **body}))
    _show_grants(pods, indices)


def _shares(indices: dict[str, int]) -> None:
    _heading("1. Scheduler and node agree (examples/tkestack.yaml)")
    _console.print("Three pods each ask for tencent.com/vcuda-core: 60 and vcuda-memory: 25.")
    private_folder(_CUDA)
    (_CUDA / "lib64").mkdir()
    pods = _create("tkestack.yaml")
    _show_grants(pods, indices)
    running = [pod["metadata"]["name"] for pod in pods if _runs(pod)]
    waiting = [pod["metadata"]["name"] for pod in pods if not _runs(pod)]
    if running:
        path = _inside(running[0], 'ls -d "$LD_LIBRARY_PATH"')
        _console.print(f"{running[0]} keeps its own LD_LIBRARY_PATH and mount of CUDA: {path}")
    if running and waiting:
        _console.print(f"\nNow {running[0]} ends, and {waiting[0]} starts by itself.")
        run("kubectl", "delete", "pod", running[0])
        _show_grants([_settled(waiting[0], may_wait=False)], indices)


def _no_request() -> None:
    _heading("2. No request, no GPU (examples/no-gpu.yaml)")
    _console.print(f"The image sets {names.VISIBLE_DEVICES}=all, as CUDA images do.")
    pods = [pod["metadata"]["name"] for pod in _create("no-gpu.yaml")]
    rows = [[pod, _inside(pod, f"echo ${names.VISIBLE_DEVICES}"), _devices(pod)] for pod in pods]
    _table(["pod", names.VISIBLE_DEVICES, "sees"], rows)


def _memory_limit() -> None:
    _heading("3. A share is a limit (examples/limit.yaml)")
    _console.print("A pod with gpuallot.io/memory: 4Gi asks CUDA for 3000 MiB, twice.")
    name = _create("limit.yaml")[0]["metadata"]["name"]
    steps = "info take plain 3000 take plain 3000 info"
    for line in run(
        "kubectl", "exec", name, "--", "sh", "-c", f"cuda-try {steps} 2>&1"
    ).splitlines():
        _console.print(f"  {printable(line)}")


def _gang(node: GPUNodeSpec, indices: dict[str, int]) -> None:
    _heading("4. A job starts whole or not at all (examples/gang.yaml)")
    if sum(card.healthy and not card.mig for card in node.cards) < _GANG_SIZE:
        _console.print(f"This needs {_GANG_SIZE} whole cards, which the node doesn't have.")
        return
    first, *others = _holders() or [""]
    if others:
        run("kubectl", "delete", "pods", *others)
    beside = f", while {first} keeps its share" if first else ""
    _console.print(f"The {_GANG_SIZE} pods of a Job each ask for a whole card{beside}.")
    run("kubectl", "create", "-f", str(examples() / "gang.yaml"))
    members = until(_GANG, _members)
    _console.print(f"\n$ gpuallot explain job/{_GANG}")
    _console.print(run("gpuallot", "explain", f"job/{_GANG}").rstrip(), soft_wrap=True)
    if first:
        _console.print(f"\nNow {first} ends.")
        run("kubectl", "delete", "pod", first)
    _show_grants([_settled(name, may_wait=False) for name in members], indices)
    run("kubectl", "delete", "job", _GANG)


def _holders() -> list[str]:
    """The pods that hold cards, the oldest first, and then those that wait for some."""
    pods = [pod for pod in get("pods")["items"] if _grant_text(pod) or not _runs(pod)]
    pods.sort(key=lambda pod: (not _runs(pod), pod["metadata"]["creationTimestamp"]))
    return [pod["metadata"]["name"] for pod in pods]


def _members() -> list[str] | None:
    """The gang's pods, once all exist and have their tickets."""
    pods = get("pods", "--selector", f"{names.GANG}={_GANG}")["items"]
    ready = [p for p in pods if {"name": TICKET_GATE} not in p["spec"].get("schedulingGates", ())]
    return sorted(pod["metadata"]["name"] for pod in ready) if len(ready) == _GANG_SIZE else None


def _grant_text(pod: Any) -> str | None:
    text: str | None = pod["metadata"].get("annotations", {}).get(names.GRANT)
    return text


def _show_grants(pods: Sequence[Any], indices: dict[str, int]) -> None:
    rows = []
    for pod in pods:
        name, grant = pod["metadata"]["name"], _grant_text(pod)
        if grant is None:
            rows.append([name, "waits, unbound", "", ""])
            continue
        parts = read_grant(grant).containers["main"]
        granted = ", ".join(f"card {indices[part.uuid]} ({part.amount()})" for part in parts)
        rows.append([name, pod["status"]["phase"], granted, _devices(name)])
    _table(["pod", "state", "grant", "sees"], rows)
    for pod in pods:
        if reason := _why_unscheduled(pod):
            _console.print(f"{pod['metadata']['name']} waits: {printable(reason)}")


def _create(example: str) -> list[Any]:
    """One at a time, so that the order in the file decides who waits."""
    return [_create_pod(document.value) for document in read_objects(examples() / example)]


def _create_pod(manifest: Any) -> Any:
    run("kubectl", "create", "-f", "-", given=json.dumps(manifest).encode())
    return _settled(manifest["metadata"]["name"], may_wait=True)


def _settled(name: str, *, may_wait: bool) -> Any:
    def settled() -> Any:
        pod = get("pod", name)
        return pod if _runs(pod) or (may_wait and _why_unscheduled(pod)) else None

    return until(name, settled)


def _runs(pod: Any) -> bool:
    return bool(pod["status"]["phase"] == "Running")


def _why_unscheduled(pod: Any) -> str | None:
    for condition in pod["status"].get("conditions", ()):
        if condition.get("reason") == "Unschedulable":
            # The rest is the stock scheduler's remarks on claims and preemption.
            return str(condition["message"]).split(". ")[0]
    return None


def _devices(pod: str) -> str:
    return _inside(pod, "ls /dev/nvidia[0-9]* 2>/dev/null || echo no card")


def _inside(pod: str, script: str) -> str:
    return " ".join(run("kubectl", "exec", pod, "--", "sh", "-c", script).split())


def _heading(text: str) -> None:
    _console.print(f"\n{text}", style="bold")


def _table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(*headers, box=None, header_style="dim", padding=(0, 2))
    for row in rows:
        table.add_row(*map(printable, row))
    _console.print(table)
