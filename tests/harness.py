"""Drive a running `gpuallot demo` from outside, as an operator on its node would."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from audit import CLAIMS, audit
from builders import GPU, GRANT, TICKET, gpu_node, uuid
from gpuallot.model.cards import GPUNode
from gpuallot.model.config import Config
from gpuallot.sandbox.driver import inject_fault, install_driver, make_device_nodes, reset_card
from gpuallot.sandbox.release import render
from gpuallot.sandbox.settings import INSTALLED
from gpuallot.sandbox.sysfs import make_sysfs

GPUALLOT = [sys.executable, "-m", "gpuallot"]
# Well under the five minutes after which kube-scheduler would hide a missed wake-up.
PATIENCE = 75
GPU_NODES = "/apis/gpuallot.io/v1alpha1/gpunodes"
PATHS = {
    "Pod": "/api/v1/namespaces/{}/pods",
    "ResourceQuota": "/api/v1/namespaces/{}/resourcequotas",
    "LimitRange": "/api/v1/namespaces/{}/limitranges",
    "Deployment": "/apis/apps/v1/namespaces/{}/deployments",
    "ResourceClaim": CLAIMS,
    "ResourceClaimTemplate": "/apis/resource.k8s.io/v1/namespaces/{}/resourceclaimtemplates",
    "Lease": "/apis/coordination.k8s.io/v1/namespaces/gpuallot/leases",
    "Namespace": "/api/v1/namespaces",
    "Node": "/api/v1/nodes",
    "GPUNode": GPU_NODES,
}
CHECKPOINT = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
NOT_PREPARED = "FailedPrepareDynamicResources"
EVENTS = "/api/v1/namespaces/default/events"
PODS = PATHS["Pod"].format("default")
# The proxy lets tests reach the API through a file, from outside the network namespace.
INSIDE = """
kubectl proxy --unix-socket=$CLUSTER/api.sock --disable-filter >/dev/null 2>&1 &
env -0 >$CLUSTER/env; echo ready "$1"; read -r line; exit 7
"""
ASK_RUNTIME = """
import asyncio, pathlib, gpuallot.cri
print(asyncio.run(gpuallot.cri.Runtime(pathlib.Path("/run/containerd/containerd.sock")).running()))
"""


class RefusedError(Exception):
    pass


def eventually(check, seconds=PATIENCE, what=None):
    """The first true result. Assertions and API errors count as not yet."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if result := check():
                return result
            problem = f"it gave {result!r}"
        except (AssertionError, RefusedError, httpx2.TransportError) as error:
            problem = repr(error)
        assert time.monotonic() < deadline, f"{what or check} not true in {seconds} s: {problem}"
        time.sleep(0.1)


def becomes(read, expected):
    """Wait until a reading has that value, for what a daemon publishes in its own time."""

    def check():
        found = read()
        assert found == expected, f"{found!r} is not {expected!r}"
        return True

    eventually(check, what=read)


def first_child(pid):
    tasks = Path("/proc").glob("[0-9]*/stat")
    return next(int(t.parent.name) for t in tasks if _parent(t) == pid)


def _parent(stat):
    with suppress(OSError):
        return int(stat.read_text().rpartition(")")[2].split()[1])
    return None


@contextmanager
def sandbox(folder, *options, node=None):
    node = node or gpu_node(16384, 16384)
    (folder / "node.json").write_text(json.dumps(node))
    command = [*GPUALLOT, "demo", "--node", folder / "node.json", "--keep-logs", folder, *options]
    with subprocess.Popen(
        [*command, "--", "sh", "-c", INSIDE, "sh", "--help"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        assert process.stdout.readline() == b"ready --help\n", (
            f"no cluster; see the logs in {folder}"
        )
        cluster = Cluster(process.pid, node)
        try:
            yield cluster
        finally:
            cluster.http.close()
    assert process.returncode == 7, "demo exits with its command's status"


class Cluster:
    def __init__(self, launcher, node):
        # The launcher's child made the namespaces, and its child is process 1 in them.
        self.pid = first_child(first_child(launcher))
        entries = self.path("/run/cluster/env").read_text().split("\0")
        self.env = dict(entry.split("=", 1) for entry in entries if entry)
        transport = httpx2.HTTPTransport(uds=str(self.path("/run/cluster/api.sock")))
        self.http = httpx2.Client(transport=transport, base_url="http://localhost", timeout=30)
        self.node = node
        self.stopped = set()
        self._configured = set()
        self._config = self.path("/run/cluster/gpuallot.yaml").read_text()
        eventually(lambda: self.get("/api"))

    # The node.

    def path(self, inside):
        return Path(f"/proc/{self.pid}/root{inside}")

    def enter(self, *command):
        return ["nsenter", "-t", str(self.pid), "-m", "-n", "-u", "-i", "-p", "-C", *command]

    def sh(self, script, check=True):
        result = subprocess.run(
            self.enter("sh", "-c", script),
            env=self.env,
            capture_output=True,
            text=True,
            check=False,
            stdin=subprocess.DEVNULL,
        )
        assert not check or result.returncode == 0, f"{script}: {result.stdout}{result.stderr}"
        return result.stdout.strip() if check else result

    def python(self, code):
        return self.sh(shlex.join([sys.executable, "-c", code]))

    def start(self, name):
        self.sh(f"$CLUSTER/start {name}")
        self.stopped.discard(name)
        if name == "containerd":
            # A kubelet that starts before this exits, and nothing here would start it again.
            eventually(lambda: self.python(ASK_RUNTIME))

    def stop(self, name, how="KILL"):
        self.sh(f"$CLUSTER/stop {name} {how}")
        self.stopped.add(name)

    def signal(self, name, number):
        self.sh(f"kill -s {signal.Signals(number).name[3:]} $(cat $CLUSTER/{name}.pid)")

    def log(self, name):
        return self.path(f"/run/cluster/{name}.log").read_text(errors="replace")

    def fetch(self, url):
        return self.sh(f"busybox wget -qO- {url}", check=False).stdout

    def metrics(self):
        return self.fetch("$GPUALLOT_METRICS_URL")

    def series(self, name, **labels):
        """The agent's samples of that name which have those labels."""
        return samples_of(self.metrics(), name, **labels)

    def specs(self):
        return sorted(self.path("/run/cdi").glob("gpuallot-grant_*"))

    def change_cards(self, node, **features):
        """As hardware would: the agent finds out by itself."""
        spec = msgspec.convert(node, GPUNode).spec
        make_device_nodes(spec, self.path("/dev"))
        make_sysfs(spec, self.path("/run/cluster/sys"))
        install_driver(spec, self.path("/run/nvidia/driver"), **features)
        if not self.path("/run/nvidia/driver/run/nvidia-persistenced/socket").exists():
            self.python(
                "import pathlib; from gpuallot.sandbox.driver import start_kernel\n"
                "start_kernel(pathlib.Path('/run/nvidia/driver'))"
            )
        self.node = node

    def inject(self, index, *faults):
        inject_fault(self.path("/run/nvidia/driver"), uuid(index), *faults)

    def reset_card(self, index, how="reset"):
        """As an operator would: again and again, until nothing has the card open."""

        def reset():
            with suppress(BlockingIOError):
                reset_card(self.path("/run/nvidia/driver"), index, uuid(index), how)
                return True
            return False

        eventually(reset, what=f"card {index} can be reset")

    def use_cards(self, *cards, **settings):
        """With settings too, as `configure` takes them, in the same restart."""
        self.use_node(gpu_node(*cards), **settings)

    def use_node(self, node, **settings):
        if node != self.node:
            self.stop("agent")
            self.change_cards(node)
        if settings:
            self.configure(**settings)
        if "agent" in self.stopped:
            self.start("agent")
            self.await_ready()

    def configure(self, *parts, ready=True, **settings):
        """Lay these settings over the sandbox's own, and restart those parts: by default the agent.

        With "control" among them, the webhook and the other installed objects follow too.
        """
        config = json.loads(self._config)
        for key, value in settings.items():
            config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
        file = self.path("/run/cluster/gpuallot.yaml")
        if config == json.loads(file.read_text()):
            return
        file.write_text(json.dumps(config))
        parts = self._configured | set(parts or ["agent"])
        self._configured = parts if settings else set()
        if "control" in parts:
            self._upgrade(config)
        self.restart(*sorted(parts), ready=ready)

    def _upgrade(self, config):
        """Change the installed objects to those that the chart has for this configuration."""
        release = render(
            msgspec.convert(config, Config),
            helm=self.path("/run/cluster/bin/helm").readlink(),
            kube_version=self.get("/version")["gitVersion"],
            serves_claims=self.http.get("/apis/resource.k8s.io/v1").is_success,
            ca_pem=self.path("/run/cluster/ca.crt").read_text(),
        )
        installed = json.loads(self.path(INSTALLED).read_text())
        old, new = by_name(installed["items"]), by_name(release.objects)
        file = "/run/cluster/object.json"
        for key, each in (old | new).items():
            if old.get(key) != new.get(key):
                self.path(file).write_text(json.dumps(each))
                verb = f"patch --type merge --patch-file {file}" if key in old else "create"
                self.sh(f"kubectl {verb if key in new else 'delete'} -f {file}")
        self.path(INSTALLED).write_text(json.dumps(installed | {"items": release.objects}))

    def restart(self, *names, ready=True):
        for name in names:
            if name not in self.stopped:
                self.stop(name)
            self.start(name)
        if ready:
            self.await_ready()

    def await_ready(self):
        cards = self.node["spec"]["cards"]

        def ready():
            assert self.fetch("127.0.0.1:9400/readyz") == "ok\n"
            assert self.fetch("127.0.0.1:9444/readyz") == "ok\n"
            assert "gpuallot_guard_connected 1" in self.metrics()
            spec = self.gpu_node()
            assert "closed" not in spec
            assert [c["memoryMiB"] for c in spec["cards"]] == [c["memoryMiB"] for c in cards]
            offered = self.get("/api/v1/nodes/node1")["status"]["allocatable"]
            assert offered.get(TICKET) == str(len(cards) * spec["sharesPerCard"])
            # A card with a share on it is not counted.
            healthy = sum(card.get("healthy", True) for card in cards)
            return int(offered.get(GPU, 0)) >= healthy - len(self.specs())

        eventually(ready, 60, "gpuallot is ready")

    # The API.

    def request(self, method, path, body=None, **options):
        headers = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}
        response = self.http.request(method, path, json=body, headers=headers, **options)
        if response.is_error:
            raise RefusedError(response.json()["message"] if response.text[:1] == "{" else response)
        return response.json()

    def get(self, path, **params):
        return self.request("GET", path, params=params)

    def create(self, *objects, **params):
        for body in objects:
            path = PATHS[body["kind"]].format(body["metadata"].get("namespace", "default"))
            made = self.request("POST", path, body, params=params)
        return made

    def delete(self, name, **params):
        self.request("DELETE", f"{PODS}/{name}", params=params)

    def end(self, name):
        """Delete a running pod, and spare the two seconds that the kubelet gives its process."""
        process = self.process(self.pod(name))
        self.delete(name)
        self.sh(f"kill -s KILL {process.name}", check=False)

    def gpu_node(self):
        return self.get(f"{GPU_NODES}/node1")["spec"]

    def label(self, **labels):
        self.request("PATCH", "/api/v1/nodes/node1", {"metadata": {"labels": labels}})

    def offers(self, amounts):
        """Wait until the kubelet reports these as allocatable."""

        def check():
            offered = self.get("/api/v1/nodes/node1")["status"]["allocatable"]
            assert {name: int(offered.get(name, 0)) for name in amounts} == amounts
            return True

        eventually(check, what="the node's resources")

    def pod(self, name, namespace="default"):
        return self.get(f"{PATHS['Pod'].format(namespace)}/{name}")

    def pods(self):
        return self.get("/api/v1/pods")["items"]

    def only(self, *names):
        """Wait until these are all the pods. An evicted one is listed past its container's end."""

        def check():
            assert sorted(each["metadata"]["name"] for each in self.pods()) == sorted(names)
            return True

        eventually(check, what="the other pods are gone")

    def events(self, name, reason):
        selector = f"involvedObject.name={name},reason={reason}"
        return [e["message"] for e in self.get("/api/v1/events", fieldSelector=selector)["items"]]

    def told(self, name, reason, words=""):
        """The first such event with those words. Events are written after what they tell of."""

        def check():
            messages = self.events(name, reason)
            assert any(words in each for each in messages), messages
            return next(each for each in messages if words in each)

        return eventually(check, what=f"{name} has the event {reason}")

    def nudge(self, name, namespace="default"):
        """After a failure the kubelet waits 10 s or more, unless the pod changes."""
        patch = {"metadata": {"annotations": {"nudged": str(time.time())}}}
        self.request("PATCH", f"{PATHS['Pod'].format(namespace)}/{name}", patch)

    def running(self, name, namespace="default", seconds=PATIENCE, nudge=False):
        """With `nudge`, a bound pod is tried again each second, and so doesn't start unaided."""
        nudged = 0

        def check():
            nonlocal nudged
            pod = self.pod(name, namespace)
            stuck = nudge and "nodeName" in pod["spec"] and not is_running(pod)
            if stuck and time.monotonic() > nudged + 1:
                nudged = time.monotonic()
                self.nudge(name, namespace)
            if pod["status"]["phase"] == "Failed":
                raise RuntimeError(f"{name} failed: {pod['status']}")
            assert is_running(pod), pod["status"]
            return pod

        return eventually(check, seconds, f"{name} runs")

    def run(self, manifest):
        made = self.create(manifest)["metadata"]
        return self.running(made["name"], made["namespace"])

    def unbound(self, name, words=""):
        """The scheduler's reason, once it has turned the pod down with those words."""

        def check():
            pod = self.pod(name)
            assert "nodeName" not in pod["spec"]
            assert grant_of(pod) is None
            conditions = pod["status"].get("conditions", ())
            reasons = [c.get("message", "") for c in conditions if c["reason"] != "SchedulingGated"]
            assert any(reason and words in reason for reason in reasons), reasons
            return reasons[0]

        return eventually(check, what=f"{name} waits unbound")

    def ungated(self, name):
        """Wait until control has written the pod's claim. No Binding is taken before."""
        eventually(lambda: "schedulingGates" not in self.pod(name)["spec"])

    def held(self, name, words):
        """Wait until the node holds a container back with those words."""

        def check():
            status = self.pod(name)["status"]
            assert status["phase"] == "Pending", status
            states = [c["state"].get("waiting", {}) for c in status.get("containerStatuses", ())]
            reasons = [state.get("message", "") for state in states]
            reasons += self.events(name, NOT_PREPARED) + self.events(name, "GPUWaiting")
            assert any(words in reason for reason in reasons), reasons
            return True

        eventually(check, what=f"{name} is held")

    def bind(self, name, grant, node="node1"):
        """Bind with a grant of our choosing, as a faulty control would."""
        self.ungated(name)
        metadata = {"name": name, "annotations": {GRANT: grant}}
        body = {"apiVersion": "v1", "kind": "Binding", "metadata": metadata}
        self.path("/run/cluster/binding.json").write_text(
            json.dumps(body | {"target": {"name": node}})
        )
        self.sh(
            "kubectl --kubeconfig $CLUSTER/gpuallot-control.kubeconfig create --raw "
            f"{PODS}/{name}/binding -f $CLUSTER/binding.json"
        )

    # Containers, read from the kernel and not from anything that gpuallot says.

    def container_id(self, pod, name="main"):
        status = pod["status"]
        statuses = status.get("initContainerStatuses", []) + status["containerStatuses"]
        return next(s for s in statuses if s["name"] == name)["containerID"].split("//")[1]

    def process(self, pod, name="main"):
        folder = (
            f"/run/containerd/io.containerd.runtime.v2.task/k8s.io/{self.container_id(pod, name)}"
        )
        return self.path(f"/proc/{self.path(f'{folder}/init.pid').read_text()}")

    def cards_seen(self, pod, name="main"):
        nodes = (self.process(pod, name) / "root/dev").glob("nvidia[0-9]*")
        return sorted(os.minor(node.stat().st_rdev) for node in nodes)

    def environment(self, pod, name="main"):
        entries = (self.process(pod, name) / "environ").read_text().split("\0")
        return dict(entry.split("=", 1) for entry in entries if entry)

    def oci_spec(self, pod, name="main"):
        info = self.sh(f"ctr -n k8s.io containers info --spec {self.container_id(pod, name)}")
        return json.loads(info)

    def exec(self, pod, script, name="main"):
        metadata = pod["metadata"]
        target = f"-n {metadata['namespace']} {metadata['name']} -c {name}"
        return self.sh(f"kubectl exec {target} -- sh -c {shlex.quote(script)}")

    def audit(self):
        # A deleted pod is Failed from its container's end until the kubelet removes it.
        pods = [pod for pod in self.pods() if "deletionTimestamp" not in pod["metadata"]]
        assert not [pod["status"] for pod in pods if pod["status"]["phase"] == "Failed"]
        return audit(self, [(pod, grant_of(pod)) for pod in pods if is_running(pod)])

    def clear(self):
        """Remove what a test made, and see that the node keeps nothing of it."""
        self.remove_pods()
        self.configure(ready=False)
        if self.known_plugins():
            self.forget_plugins()
        self.await_ready()
        for daemon in ("agent", "control"):
            assert not re.search("^Traceback", self.log(daemon), re.MULTILINE), self.log(daemon)

    def known_plugins(self):
        file = self.path(CHECKPOINT)
        return json.loads(file.read_text())["Data"]["RegisteredDevices"] if file.exists() else {}

    def forget_plugins(self):
        """Left alone, the kubelet forgets a plugin that has gone only after five minutes."""
        self.stop("kubelet")
        self.stop("agent")
        zero = dict.fromkeys(self.known_plugins(), "0")
        status = {"status": {"capacity": zero, "allocatable": zero}}
        self.request("PATCH", "/api/v1/nodes/node1/status", status)
        self.path(CHECKPOINT).unlink()
        self.start("kubelet")
        self.start("agent")

    def remove_pods(self):
        for name in sorted(self.stopped):
            self.start(name)
        eventually(lambda: self.get("/api/v1/namespaces"), 60)
        for file in self.path("/run/cluster/static-pods").iterdir():
            file.unlink()
        for kind in ("Deployment", "ResourceQuota"):
            self.request("DELETE", PATHS[kind].format("default"))
        for collection in ("/apis/apps/v1/namespaces/default/replicasets", EVENTS):
            self.request("DELETE", collection)

        def empty():
            for namespace in {pod["metadata"]["namespace"] for pod in self.pods()}:
                path = PATHS["Pod"].format(namespace)
                self.request("DELETE", path, params={"gracePeriodSeconds": 0})
            # The kubelet would give each container two seconds, after every test.
            tasks = self.path("/run/containerd/io.containerd.runtime.v2.task/k8s.io")
            with suppress(OSError):
                if pids := [file.read_text() for file in tasks.glob("*/init.pid")]:
                    self.sh(f"kill -s KILL {' '.join(pids)}", check=False)
            shares = list(self.path("/var/lib/gpuallot/shares").glob("*"))
            return not self.pods() and not self._remove_claims() and not self.specs() + shares

        eventually(empty, 90, "all pods, claims and specs are gone")

    def _remove_claims(self):
        """True if there were any."""
        found = False
        for kind in ("ResourceClaim", "ResourceClaimTemplate"):
            answer = self.http.get(PATHS[kind].replace("/namespaces/{}", ""))
            # A cluster without DRA has no such path.
            for each in answer.json()["items"] if answer.is_success else ():
                found, metadata = True, each["metadata"]
                path = PATHS[kind].format(metadata["namespace"])
                self.http.delete(f"{path}/{metadata['name']}")
        return found


def by_name(objects):
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def samples_of(text, name, **labels):
    """As (labels, value). Line by line, since a whole page's counters would gain `_total`."""
    lines = (line for line in text.split("\n") if re.match(rf"{name}[{{ ]", line))
    found = (next(text_string_to_metric_families(line)).samples[0] for line in lines)
    return [(s.labels, s.value) for s in found if labels.items() <= s.labels.items()]


def is_running(pod):
    statuses = pod["status"].get("containerStatuses", ())
    return pod["status"]["phase"] == "Running" and all("running" in s["state"] for s in statuses)


def grant_of(pod):
    text = pod["metadata"].get("annotations", {}).get(GRANT)
    return text and json.loads(text)
