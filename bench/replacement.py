"""How soon a Deployment serves again after Xid 95 has ended its container, and what a drain takes.

gpuallot demo --node bench/node.yaml -- python bench/replacement.py
"""

import json
import statistics
import subprocess
import sys
import time

from targets import Targets

from gpuallot.sandbox.driver import inject_fault
from gpuallot.sandbox.settings import DRIVER_ROOT

# Each costs the node a card for good.
TRIALS = 4
PATIENCE_SECONDS = 120
LABELS = {"app": "serve"}
SCRIPT = "trap exit TERM; until [ -e /tmp/failed ]; do sleep 0.1; done; exit 1"
MAIN = {
    "name": "main",
    "image": "localhost/busybox:1",
    "command": ["sh", "-c", SCRIPT],
    "resources": {"limits": {"gpuallot.io/memory": "4Gi"}},
}
DEPLOYMENT = {
    "apiVersion": "apps/v1",
    "kind": "Deployment",
    "metadata": {"name": "serve"},
    "spec": {
        "selector": {"matchLabels": LABELS},
        "template": {"metadata": {"labels": LABELS}, "spec": {"containers": [MAIN]}},
    },
}


def run(*command, given=None):
    return subprocess.run(
        command, input=given, check=True, text=True, stdout=subprocess.PIPE
    ).stdout


def serving(other_than=None):
    """The name and the card of a pod that is ready."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        for pod in json.loads(run("kubectl", "get", "--raw", "/api/v1/pods"))["items"]:
            metadata, states = pod["metadata"], pod["status"].get("containerStatuses", ())
            if metadata["name"] != other_than and any(state["ready"] for state in states):
                grant = json.loads(metadata["annotations"]["gpuallot.io/grant"])
                return metadata["name"], grant["containers"]["main"][0]["uuid"]
        time.sleep(0.1)
    sys.exit(f"no pod was ready in {PATIENCE_SECONDS} s")


def delete(name, _card):
    run("kubectl", "delete", "pod", name, "--wait=false")


def fail(name, card):
    inject_fault(DRIVER_ROOT, card, "xid 95")
    run("kubectl", "exec", name, "--", "touch", "/tmp/failed")


def drain(_name, card):
    run("gpuallot", "drain", "node1", card)


def seconds_after(blow):
    """From the blow until it has returned and another pod is ready."""
    name, card = serving()
    began = time.monotonic()
    blow(name, card)
    _, new_card = serving(other_than=name)
    seconds = time.monotonic() - began
    if blow is not delete and new_card == card:
        sys.exit(f"the new pod has the same card, {card}")
    subprocess.run(
        ["kubectl", "wait", "--for=delete", f"pod/{name}"], check=True, capture_output=True
    )
    return seconds


def main():
    run("kubectl", "create", "-f", "-", given=json.dumps(DEPLOYMENT))
    pairs = [(seconds_after(delete), seconds_after(fail)) for _ in range(TRIALS)]
    deleted, failed = (statistics.median(each) for each in zip(*pairs, strict=True))
    print(f"ready again after the pod was deleted, median: {deleted:.1f} s")
    print(f"ready again after Xid 95, median: {failed:.1f} s, {failed / deleted:.1f} times that")
    print(f"a drain of its card: {seconds_after(drain):.1f} s")
    targets = Targets()
    targets.check("most seconds after Xid 95", max(seconds for _, seconds in pairs), most=30)
    return int(targets.missed)


if __name__ == "__main__":
    sys.exit(main())
