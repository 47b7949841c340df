"""The agent's inventory on a simulated machine, with no cluster."""

import json
import subprocess
import sys
from pathlib import Path

import msgspec

from gpuallot.model.cards import GPUNodeSpec
from gpuallot.sandbox.driver import install_driver, make_device_nodes
from gpuallot.sandbox.sysfs import make_sysfs
from harness import eventually


class Machine:
    def __init__(self, root):
        self.root, self.config, self.process = root, root / "config.json", None
        self.strategy, self.cordons = "mixed", {}
        folders = {"hostRoot": "", "sysfsRoot": "sys", "stateDir": "state"}
        agent = {key: str(root / folder) for key, folder in folders.items()}
        settings = {"agent": agent, "peers": {"memoryScaling": 1.5}, "health": {"probeSeconds": 1}}
        self.config.write_text(json.dumps({"apiVersion": "gpuallot.io/v1alpha1", **settings}))
        (root / "dev").mkdir()

    def lay_out(self, node, **driver):
        install_driver(node, self.root, **driver)
        make_sysfs(node, self.root / "sys")
        make_device_nodes(node, self.root / "dev")

    def start(self):
        program, pipe = Path(__file__).parent / "unit/agent/inventory_program.py", subprocess.PIPE
        command = [sys.executable, program, self.config]
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)

    def stop(self):
        if self.process:
            self.process.communicate()

    def ask(self, reset=()):
        wishes = {"strategy": self.strategy, "cordons": self.cordons, "reset": reset}
        print(json.dumps(wishes), file=self.process.stdin, flush=True)
        seen = json.loads(self.process.stdout.readline())
        seen["node"] = msgspec.convert(seen["node"], GPUNodeSpec)
        return not seen["problem"] and seen["node"].mig_strategy == self.strategy and seen

    def seen(self):
        return eventually(self.ask)

    def faults(self):
        return [card.fault and card.fault[:7] for card in self.seen()["node"].cards]
