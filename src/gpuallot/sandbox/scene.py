"""Fill the demo's cluster with three teams at work, for `demo --ui` to show."""

from typing import Final

from gpuallot.sandbox import examples
from gpuallot.sandbox.driver import inject_fault
from gpuallot.sandbox.settings import DRIVER_ROOT, NODE
from gpuallot.sandbox.shell import get, run, until

_DOUBLE_BIT_ERROR: Final = "xid 48"


def start_scene() -> None:
    """Break the last card, start the teams' pods, and then a job for which they leave no room."""
    *sound, last = get("gpunode", NODE)["spec"]["cards"]
    if sound:
        inject_fault(DRIVER_ROOT, last["uuid"], _DOUBLE_BIT_ERROR)
        until("the faulty card", lambda: _is_faulty(last["uuid"]) or None)
    run("kubectl", "create", "-f", str(examples() / "ui/teams.yaml"))
    until("the teams' pods", lambda: _are_placed() or None)
    run("kubectl", "create", "-f", str(examples() / "ui/job.yaml"))


def _is_faulty(uuid: str) -> bool:
    cards = get("gpunode", NODE)["spec"]["cards"]
    return not any(card["uuid"] == uuid and card.get("healthy", True) for card in cards)


def _are_placed() -> bool:
    """Or turned down, as some are on a smaller node than the scene's own."""
    pods = get("pods", "--all-namespaces")["items"]
    owners = get("deployments,statefulsets", "--all-namespaces", "--selector", "scene")["items"]
    expected = sum(owner["spec"]["replicas"] for owner in owners)
    return len(pods) >= expected and all(pod["status"].get("conditions") for pod in pods)
