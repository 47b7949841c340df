"""The gang part of the fault test: kill the leader at each step of a gang, and then at random.

Most steps last a few milliseconds. So the cluster itself holds a gang there, by an admission
policy, a victim that is slow to end, a stopped scheduler or a volume that is slow to come.
"""

import json
import signal
import time
from collections import Counter
from contextlib import contextmanager, suppress
from math import inf

from builders import GPU, TICKET, gpu_node
from faults import teams
from faults.checker.jobs import job_of
from faults.storm import AWAY, checker_of, noting_to, report_crashes
from faults.teams import BORROWER, NODES, OWNER, Step
from harness import PATHS, RefusedError, eventually, sandbox

_SCHEDULER = "gpuallot-scheduler"
_GATE = "gpuallot.io/job"
# For each thing that has to happen. A new leader is at work within a few seconds.
_PATIENCE_SECONDS = 60
_ARRIVAL_SECONDS = 0.4
_ADMISSION = "/apis/admissionregistration.k8s.io/v1"
_HOLD = "example.com/hold"
_SLOW = "slow"
# What the policy refuses of each gang's member 1, in a namespace with that label.
_REFUSED = {Step.EVICTING: "eviction", Step.PLANNED: "gate", Step.BINDING: "binding"}
_WRITE = f"""
    has(request.subResource) && request.subResource != '' ? request.subResource
    : has(object.spec.schedulingGates) && object.spec.schedulingGates.exists(g, g.name == '{_GATE}')
    ? '' : 'gate'
"""
_PASSES = f"""
    (has(object.deleteOptions) && has(object.deleteOptions.dryRun)
        && size(object.deleteOptions.dryRun) > 0)
    || !request.name.endsWith('-1')
    || variables.write != namespaceObject.metadata.labels['{_HOLD}']
"""


class _StuckError(Exception):
    pass


@contextmanager
def gang_cluster(folder, **settings):
    """A cluster with an elected leader, the teams' Queues, and nodes that have no kubelet."""
    config = {"apiVersion": "gpuallot.io/v1alpha1", "control": {"leaderLease": _SCHEDULER}}
    (file := folder / "config.json").write_text(json.dumps(config | settings))
    with sandbox(folder, "--containerd", "2", "--config", file) as cluster:
        for name, cards in NODES.items():
            _add_node(cluster, name, cards)
        for name in (OWNER, BORROWER):
            cluster.create({"kind": "Namespace", "metadata": {"name": name}})
        for path, body in _furniture():
            cluster.request("POST", path, body)
        for name in (OWNER, BORROWER):
            path = f"/api/v1/namespaces/{name}/serviceaccounts/default"
            eventually(lambda path=path: cluster.get(path))
        yield cluster


def _add_node(cluster, name, cards):
    room = {"cpu": 8, "memory": "8Gi", "pods": "110", GPU: len(cards), TICKET: 64}
    metadata = {"name": name, "labels": teams.POOL | {"kubernetes.io/hostname": name}}
    cluster.create({"kind": "Node", "metadata": metadata, "status": {"allocatable": room}})
    cluster.request("PATCH", f"/api/v1/nodes/{name}", {"spec": {"taints": None}})
    lease = {"renewTime": time.strftime("%FT%T.000000Z", time.gmtime())}
    agent = {"name": name, "labels": {"gpuallot.io/agent": "true"}}
    cluster.create(
        {"kind": "Lease", "metadata": agent, "spec": lease | {"leaseDurationSeconds": 86400}},
        gpu_node(*cards, servesClaims=True) | {"metadata": metadata},
    )


def _furniture():
    named = {"metadata": {"name": "hold"}}
    rules = [
        {"apiGroups": [""], "apiVersions": ["v1"], "operations": [verb], "resources": resources}
        for verb, resources in (("UPDATE", ["pods"]), ("CREATE", ["pods/binding", "pods/eviction"]))
    ]
    held = {"matchExpressions": [{"key": _HOLD, "operator": "Exists"}]}
    policy = {
        "matchConstraints": {"resourceRules": rules, "namespaceSelector": held},
        "variables": [{"name": "write", "expression": _WRITE}],
        "validations": [{"expression": _PASSES, "message": "the fault test holds it"}],
    }
    binding = {"policyName": "hold", "validationActions": ["Deny"]}
    storage = {"provisioner": "example.com/slow", "volumeBindingMode": "WaitForFirstConsumer"}
    yield f"{_ADMISSION}/validatingadmissionpolicies", named | {"spec": policy}
    yield f"{_ADMISSION}/validatingadmissionpolicybindings", named | {"spec": binding}
    yield "/apis/storage.k8s.io/v1/storageclasses", {"metadata": {"name": _SLOW}} | storage
    urgent = {"metadata": {"name": teams.URGENT}, "value": 1000}
    yield "/apis/scheduling.k8s.io/v1/priorityclasses", urgent
    yield from (("/apis/gpuallot.io/v1alpha1/queues", queue) for queue in teams.queue_objects())


class GangRun:
    def __init__(self, cluster, log=None):
        self._cluster = cluster
        self._note = noting_to(log)
        self._checker = checker_of(
            cluster,
            self._note,
            [card for cards in NODES.values() for card in cards],
            queues=teams.QUEUES,
            partial_seconds=_PATIENCE_SECONDS,
        )
        self._kills = Counter()
        # The names of the pods that have yet to go.
        self._present = set()
        self._victims_linger = False

    def run(self, script):
        """The figures and violations."""
        checker, began = self._checker, time.monotonic()
        with checker:
            for trial in script.trials:
                with self._scene():
                    self._try(trial)
            with self._scene():
                self._mix(script.arrivals)
        report_crashes(self._cluster, checker)
        figures = {
            "seconds": round(time.monotonic() - began),
            "kills at a step": self._kills["step"],
            "kills at random": self._kills["random"],
            **checker.conclude(),
        }
        return figures, checker.violations

    @contextmanager
    def _scene(self):
        """Whatever goes wrong in one, the next begins with no pods."""
        with self._checker.surviving(), suppress(_StuckError):
            yield
        with self._checker.surviving(), suppress(_StuckError):
            self._hold(None)
            self._cluster.signal(_SCHEDULER, signal.SIGCONT)
            self._until("every pod is known", lambda: all(map(self._pod, self._present)))
            self._dismiss(self._present)
            self._until("all pods are gone", lambda: not self._present)

    # The leader is killed at one step.

    def _try(self, trial):
        name = job_of(trial.taker[0])
        self._note(f"{name}: {trial.step}")
        for job in trial.victims:
            self._create(job)
            self._until(f"{job_of(job[0])} is bound", lambda job=job: self._is_bound(job))
        volume = self._slow_volume(trial.taker[1]) if trial.step is Step.BARRIER else None
        self._hold(trial.step)
        self._create(trial.taker)
        self._reach(trial, volume)
        self._kill_leader("step", whole_pod=trial.whole_pod)
        self._hold(None)
        if volume:
            self._provide(volume)
        self._start_leader(whole_pod=trial.whole_pod)
        self._until(f"{name} is bound", lambda: self._is_bound(trial.taker))
        jobs, victims = self._checker.pods.jobs, [job_of(job[0]) for job in trial.victims]
        self._until(
            f"the victims of {name} are whole or gone",
            lambda: not any(map(jobs.is_partial, victims)),
            kind="partly bound",
        )

    def _reach(self, trial, volume):
        """Wait until the API server shows that the gang is at the trial's step."""
        name, victims = job_of(trial.taker[0]), [pod for job in trial.victims for pod in job]

        def evicted():
            return sum(pod.evicted_at < inf for pod in self._seen(victims))

        def ungated():
            gates = (p.latest["spec"].get("schedulingGates", ()) for p in self._seen(trial.taker))
            return sum({"name": _GATE} not in each for each in gates)

        def bound():
            return sum(pod.bound_at < inf for pod in self._seen(trial.taker))

        def wants_volume():
            claim = self._cluster.get(volume)["metadata"]
            return "volume.kubernetes.io/selected-node" in claim.get("annotations", {})

        if trial.step is Step.UNGATED:
            self._until(f"{name} evicts", evicted)
            self._cluster.signal(_SCHEDULER, signal.SIGSTOP)
            self._victims_linger = False
        shows = {
            Step.EVICTING: evicted,
            Step.EVICTED: lambda: evicted() > 1,
            Step.PLANNED: ungated,
            Step.UNGATED: lambda: ungated() == len(trial.taker),
            Step.BARRIER: wants_volume,
            Step.BINDING: bound,
        }
        self._until(f"{name} is {trial.step}", shows[trial.step])
        if trial.step is Step.BARRIER:
            # The other members' calls, which nothing shows, are close behind.
            time.sleep(0.5)
            if bound():
                self._checker.report(
                    "partly bound", name, "members were bound before one was ready"
                )
        self._note(f"{evicted()} pods are evicted, {ungated()} ungated and {bound()} bound")

    def _hold(self, step):
        self._victims_linger = step in (Step.EVICTING, Step.EVICTED, Step.UNGATED)
        patch = {"metadata": {"labels": {_HOLD: _REFUSED.get(step)}}}
        for namespace in (OWNER, BORROWER):
            self._cluster.request("PATCH", f"/api/v1/namespaces/{namespace}", patch)

    def _slow_volume(self, member):
        """Give the member a volume that kube-scheduler waits for. Returns its claim's address."""
        name, namespace = member["metadata"]["name"], member["metadata"]["namespace"]
        member["spec"]["volumes"] = [{"name": _SLOW, "persistentVolumeClaim": {"claimName": name}}]
        spec = {"storageClassName": _SLOW, "accessModes": ["ReadWriteOnce"]}
        spec["resources"] = {"requests": {"storage": "1Mi"}}
        claims = f"/api/v1/namespaces/{namespace}/persistentvolumeclaims"
        self._cluster.request("POST", claims, {"metadata": {"name": name}, "spec": spec})
        return f"{claims}/{name}"

    def _provide(self, address):
        claim = self._cluster.get(address)["metadata"]
        spec = {
            "storageClassName": _SLOW,
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "1Mi"},
            "hostPath": {"path": "/nowhere"},
            "claimRef": {key: claim[key] for key in ("namespace", "name", "uid")},
        }
        body = {"metadata": {"name": claim["name"]}, "spec": spec}
        self._cluster.request("POST", "/api/v1/persistentvolumes", body)

    # The leader is killed among many jobs.

    def _mix(self, arrivals):
        self._note(f"{len(arrivals)} jobs come and go")
        running = []

        def end_some():
            for arrival in list(running):
                pods = self._seen(arrival.pods)
                if len(pods) < len(arrival.pods):
                    continue
                done = time.time() > max(pod.bound_at for pod in pods) + arrival.seconds
                if all(pod.gone_at < inf for pod in pods):
                    running.remove(arrival)
                elif done and all(pod.evicted_at == pod.dismissed_at == inf for pod in pods):
                    self._dismiss(pod.name for pod in pods)
            return True

        for arrival in arrivals:
            self._create(arrival.pods)
            running.append(arrival)
            due = time.monotonic() + _ARRIVAL_SECONDS
            self._until("", lambda due=due: end_some() and time.monotonic() > due)
            if arrival.kill is not None:
                self._kill_leader("random", whole_pod=arrival.kill)
                self._start_leader(whole_pod=arrival.kill)
        while left := len(running):
            self._until(f"one of {left} jobs ends", lambda n=left: end_some() and len(running) < n)

    # Shared.

    def _kill_leader(self, when, *, whole_pod):
        self._cluster.stop("control")
        if whole_pod:
            self._cluster.stop(_SCHEDULER)
        self._kills[when] += 1
        self._note("control is killed" + (", with its scheduler" if whole_pod else ""))

    def _start_leader(self, *, whole_pod):
        self._cluster.start("control")
        if not whole_pod:
            self._cluster.signal(_SCHEDULER, signal.SIGCONT)
            return
        # This only spares the 15 s in which the dead scheduler's Lease would lapse.
        self._cluster.request(
            "PATCH", f"{PATHS['Lease']}/{_SCHEDULER}", {"spec": {"holderIdentity": ""}}
        )
        self._cluster.start(_SCHEDULER)

    def _create(self, pods):
        def created(pod):
            try:
                return self._cluster.create(pod)
            except RefusedError as error:
                if "failed calling webhook" not in str(error):
                    raise AssertionError(error) from error
                return False

        for pod in pods:
            name = pod["metadata"]["name"]
            self._until(f"{name} is made", lambda pod=pod: created(pod))
            self._present.add(name)

    def _pod(self, name):
        return self._checker.pods.named(name)

    def _seen(self, manifests):
        return list(filter(None, (self._pod(each["metadata"]["name"]) for each in manifests)))

    def _is_bound(self, job):
        pods = self._seen(job)
        return len(pods) == len(job) and all(p.bound_at < p.evicted_at == inf for p in pods)

    def _dismiss(self, names):
        for name in list(names):
            self._checker.pods.dismiss(name)

    def _tend(self):
        """Do for the pods what their kubelets would, and for a scheduler what its pod would."""
        for pod in filter(None, map(self._pod, list(self._present))):
            if pod.gone_at < inf:
                self._present.remove(pod.name)
            elif pod.dismissed_at < inf or (pod.evicted_at < inf and not self._victims_linger):
                path = PATHS["Pod"].format(pod.latest["metadata"]["namespace"])
                with suppress(*AWAY):
                    self._cluster.request(
                        "DELETE", f"{path}/{pod.name}", params={"gracePeriodSeconds": 0}
                    )
        for part in {"control", _SCHEDULER} - self._cluster.stopped:
            pid = self._cluster.path(f"/run/cluster/{part}.pid").read_text().strip()
            if not self._cluster.path(f"/proc/{pid}").exists():
                self._note(f"{part} has exited")
                if part == "control":
                    self._checker.report("crash", part, self._cluster.log(part)[-1000:])
                self._cluster.start(part)

    def _until(self, what, check, kind="stuck"):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not check():
            if time.monotonic() > deadline:
                self._checker.report(kind, f"not true that {what}", self._state())
                raise _StuckError
            time.sleep(0.05)
            self._tend()

    def _state(self):
        """Where each pod is, or else its gates and its scheduler's words."""
        states = {}
        for pod in filter(None, map(self._pod, sorted(self._present))):
            spec, conditions = pod.latest["spec"], pod.latest["status"].get("conditions", ())
            gates = [gate["name"] for gate in spec.get("schedulingGates", ())]
            said = [each["message"] for each in conditions if "message" in each]
            states[pod.name] = spec.get("nodeName") or gates or said
        return json.dumps(states)
