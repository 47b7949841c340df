"""Each fault and its end, and what would restart a node's programs."""

import errno
import os
import random
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, closing, contextmanager, suppress
from math import inf
from pathlib import Path

from builders import GPU, TICKET, uuid
from faults.checker.containers import AGENTS_FOLDERS
from faults.checker.rules import Outage
from faults.schedule import BOTH, DAEMONS, PARTS
from faults.workload import BUSY_CARD
from gpuallot.cdi.hook import BUILT as HOOK
from gpuallot.files.config import read_config
from gpuallot.model.config import Tickets
from gpuallot.sandbox.driver import reset_card
from gpuallot.sandbox.settings import DRIVER_ROOT
from gpuallot.watchdog import ENDING
from harness import eventually

_RELAY = Path(__file__).parents[1] / "cluster/tools/relay.py"
_RELAYED = {
    "agent": (8443, ["gpuallot-agent"]),
    "control": (8444, ["gpuallot-control", "gpuallot-scheduler"]),
}
_DISK_MIB = 48
# A reset waits for the holders of the card of this index, and there are none.
_NO_CARD = 1000
# How long a faulty card's own pods, and the agent, get to let go of it.
_RESET_SECONDS = 30


class Relay:
    def __init__(self, cluster, port):
        self._command = cluster.enter(sys.executable, "-I", "-S", str(_RELAY), str(port))
        self.open()

    def open(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(self._command, text=True, **pipes)
        self.set_mode("pass")

    def set_mode(self, mode):
        print(mode, file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == f"{mode}\n"

    def close(self):
        self._process.communicate()


@contextmanager
def exposed(cluster):
    """Gives the agent two small disks, and leads the daemons' way to the API through relays."""
    restarted = [*DAEMONS, "gpuallot-scheduler", "containerd"]
    with ExitStack() as stack:
        relays = {}
        for part in restarted:
            cluster.stop(part)
        for daemon, (port, accounts) in _RELAYED.items():
            relays[daemon] = stack.enter_context(closing(Relay(cluster, port)))
            for account in accounts:
                file = cluster.path(f"/run/cluster/{account}.kubeconfig")
                file.write_text(file.read_text().replace("10.99.0.1", f"127.0.0.1:{port}"))
        for folder in AGENTS_FOLDERS:
            cluster.sh(f"mount -t tmpfs -o size={_DISK_MIB}m,mode=755 faults {folder}")
        for part in reversed(restarted):
            cluster.start(part)
        cluster.await_ready()
        yield relays


class Harm:
    def __init__(self, cluster, relays, checker, note):
        self.kills = []
        # Only where the tickets are the plugin's.
        self.plugin_outages = []
        self.struck = Counter()
        # The pods with a controller whose programs a card's fault has ended.
        self.crashed = []
        # Those of them that were seen running on the card again before it was sound.
        self.restarted = []
        self._cluster = cluster
        self._relays = relays
        self._checker = checker
        self._note = note
        config = read_config(cluster.path("/run/cluster/gpuallot.yaml"))
        self._health = config.health
        self._has_plugin = config.claims.tickets is Tickets.PLUGIN
        self._locks = defaultdict(threading.Lock)
        # Outages that have not ended, as (part, since), and how much of the kubelet's log is old.
        self._open = []
        self._log_size = 0

    @property
    def registered(self):
        return not self._open

    def strike(self, fault):
        """Returns when the fault is over. Those that would undo each other take turns."""
        if fault.target == "card":
            # Among two dozen cards, chance would seldom choose a Deployment's.
            fault = fault._replace(card=self._card_of_a_deployment(fault))
        if fault.target in ("card", "driver"):
            keys = [fault.card]
        elif fault.target == BOTH:
            keys = [("kill", "agent"), ("kill", "kubelet")]
        else:
            keys = ["disk" if fault.target == "disk" else (fault.verb, fault.target)]
        name = f"{fault.verb} {fault.target}"
        with self._checker.surviving(), ExitStack() as stack:
            for key in keys:
                stack.enter_context(self._locks[key])
            self._note(f"{name}, {fault.seconds:.1f} s")
            getattr(self, f"_{fault.verb}")(fault, random.Random(fault.seed))
            self._note(f"{name}: over")
            with self._locks["counts"]:
                self.struck[name] += 1

    def supervise(self):
        """As systemd would. The kubelet, for one, exits if it starts before containerd."""
        for part in PARTS:
            with self._if_free(("kill", part)) as is_free:
                if is_free and not self.process(part).exists():
                    self._revive(part)
        with self._locks["outages"]:
            if self._open and self._has_registered():
                # The kubelet has yet to read the plugin's list.
                self.plugin_outages += [Outage(*each, time.time() + 1) for each in self._open]
                self._open = []
                self._note("the agent has registered")

    def process(self, part):
        pid = self._cluster.path(f"/run/cluster/{part}.pid").read_text().strip()
        return self._cluster.path(f"/proc/{pid or 0}")

    @contextmanager
    def _if_free(self, key):
        is_free = self._locks[key].acquire(blocking=False)
        try:
            yield is_free
        finally:
            if is_free:
                self._locks[key].release()

    def _revive(self, part):
        log, pid = self._cluster.log(part), self.process(part).name
        # The sandbox itself starts an agent that its watchdog has ended.
        if pid == "0" or f"{ENDING} pid={pid} " in log:
            return
        self._note(f"{part} has exited")
        if part in DAEMONS:
            self._checker.report("crash", part, log[-1000:])
        with self._away(part):
            pass

    def _has_registered(self):
        with self._cluster.path("/run/cluster/kubelet.log").open(errors="replace") as log:
            log.seek(self._log_size)
            lines = "".join(line for line in log if "Got registration request" in line)
        return GPU in lines and TICKET in lines

    @contextmanager
    def _away(self, part):
        began = time.time()
        self._cluster.stop(part)
        try:
            if self._has_plugin and part in ("agent", "kubelet"):
                with self._locks["outages"]:
                    self._open.append((part, began))
                    self._log_size = self._cluster.path("/run/cluster/kubelet.log").stat().st_size
            yield
        finally:
            self._cluster.start(part)
            self.kills.append(Outage(part, began, time.time()))

    def _kill(self, fault, _rng):
        with self._away("agent" if fault.target == BOTH else fault.target):
            if fault.target == BOTH:
                with self._away("kubelet"):
                    pass
            time.sleep(fault.seconds)

    def _hang(self, fault, _rng):
        if fault.target == "driver":
            self._cluster.inject(fault.card, "hung")
            time.sleep(self._health.hung_seconds + fault.seconds)
            self._cluster.inject(fault.card, "answers")
            return
        # It may be killed meanwhile, but not just before.
        with self._locks["kill", fault.target]:
            pid = self._cluster.path(f"/run/cluster/{fault.target}.pid").read_text().strip()
            self._cluster.sh(f"kill -s STOP {pid}", check=False)
        time.sleep(fault.seconds)
        self._cluster.sh(f"kill -s CONT {pid}", check=False)

    def _cut(self, fault, rng):
        """The connections are closed at once, or go silent first and lose what is sent."""
        relay = self._relays[fault.target]
        try:
            relay.set_mode(rng.choice(("mute", "drop")))
            time.sleep(fault.seconds)
        finally:
            # Only its end closes the connections that have gone silent.
            relay.close()
            relay.open()

    def _fill(self, fault, rng):
        with ExitStack() as stack:
            fillers = []
            for folder in map(self._cluster.path, self._some_disks(rng)):
                fillers.append(os.open(folder, os.O_TMPFILE | os.O_WRONLY))
                stack.callback(os.close, fillers[-1])
            # Again and again, since pods that end give room back.
            for _ in range(round(fault.seconds * 10)):
                for filler in fillers:
                    _fill_up(filler)
                time.sleep(0.1)

    def _lock(self, fault, rng):
        def remount(folder, how):
            # It is refused for as long as the agent has a file open for writing.
            script = f"mount -o remount,bind,{how} {folder} && echo done"
            eventually(lambda: self._cluster.sh(script))

        with self._locks["read-only"], ExitStack() as stack:
            for folder in self._some_disks(rng):
                stack.callback(remount, folder, "rw")
                remount(folder, "ro")
            time.sleep(fault.seconds)

    def _some_disks(self, rng):
        for folder in AGENTS_FOLDERS:
            disk = os.statvfs(self._cluster.path(folder))
            assert disk.f_blocks * disk.f_frsize == _DISK_MIB << 20, "this is not our tmpfs"
        return rng.choice([AGENTS_FOLDERS, AGENTS_FOLDERS[:1], AGENTS_FOLDERS[1:]])

    def _truncate(self, fault, rng):
        state = self._cluster.path(AGENTS_FOLDERS[1])
        if fault.target == "shares":
            files = _files_below(state / "shares", state / "cards")
        else:
            files = [*_files_below(self._cluster.path(AGENTS_FOLDERS[0])), *state.glob("*")]
        # A disk that is read-only would be spared.
        with self._locks["read-only"]:
            cut = [_cut_short(file, rng) for file in sorted(files) if rng.random() < 0.5]
            self._note(f"{sum(cut)} files were cut short")
            if fault.target == "shares":
                self._truncate_hook(state / "hook" / HOOK.name, rng)

    def _truncate_hook(self, program, rng):
        """Only a running agent protects it, and the runtime can do nothing without it."""
        with self._if_free(("kill", "agent")) as is_free:
            ready = "busybox timeout 2 busybox wget -qO- 127.0.0.1:9400/readyz"
            if is_free and self._cluster.sh(ready, check=False).stdout == "ok\n":
                if _cut_short(program, rng):
                    self._checker.report("failed start", "any", "the hook could be cut short")
                self._note("the hook was tried too")

    def _card_of_a_deployment(self, fault):
        numbers = range(len(self._cluster.node["spec"]["cards"]))
        used = [card for card in numbers if card != BUSY_CARD and self._controlled_on(card)]
        return random.Random(fault.seed).choice(used) if used else fault.card

    def _controlled_on(self, card):
        """Each running pod there that has a controller, with its container."""
        pods = (pod for pod in self._checker.pods.all() if pod.has_controller)
        found = ((pod, self._checker.running(pod.name)) for pod in pods if pod.gone_at == inf)
        return [
            (pod, container) for pod, container in found if container and card in container.nodes
        ]

    def _fail(self, fault, rng):
        how = rng.choice([["lost"], ["wants-reset"], ["xid 95", "wants-reset"]])
        self._cluster.inject(fault.card, *how)
        # Long enough for the agent to look at its cards.
        time.sleep(self._health.scan_seconds)
        # Only now, or the kubelet would start them again before a fault with no Xid is known.
        ended = self._controlled_on(fault.card)
        for pod, container in ended:
            self._checker.pods.dismiss(pod.name)
            self._cluster.sh(f"kill -s KILL {container.pid}", check=False)
            self.crashed.append(pod)
        time.sleep(fault.seconds)
        pids = {container.pid for _, container in ended}
        for pod, container in self._controlled_on(fault.card):
            if container.pid not in pids and any(pod is each for each, _ in ended):
                self._note(f"{pod.name} has started again on card {fault.card}")
                self.restarted.append(pod)
        root, card = self._cluster.path(DRIVER_ROOT), uuid(fault.card)
        deadline = time.monotonic() + _RESET_SECONDS
        # The agent never lets go of a lost card, which would take a reboot.
        while how != ["lost"] and time.monotonic() < deadline:
            with suppress(BlockingIOError):
                reset_card(root, fault.card, card, "reload")
                return
            time.sleep(0.2)
        # Other faults may keep any card open. Here it just comes back.
        self._note(f"card {fault.card} comes back with no reset")
        reset_card(root, _NO_CARD, card, "reload")


def _files_below(*folders):
    """Unlike `rglob`, this passes over a folder that goes meanwhile."""
    walks = (step for folder in folders for step in os.walk(folder))
    return [Path(folder, name) for folder, _, names in walks for name in names]


def _cut_short(file, rng):
    """False for a folder, and for a file that has gone or is a running program."""
    with suppress(OSError):
        os.truncate(file, rng.choice((0, file.stat().st_size // 2)))
        return True
    return False


def _fill_up(descriptor):
    try:
        while True:
            os.write(descriptor, bytes(1 << 20))
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
