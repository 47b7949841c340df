"""Render the chart, and read what it makes."""

import json
import subprocess

import yaml

from builders import gpu_node
from charted import CHART
from gpuallot.files.config import read_config
from gpuallot.sandbox.programs import find_helm
from harness import by_name

EVERYTHING = {
    "agent": {"nvidiaConfigMap": "plugin"},
    "mps": {"enabled": True},
    "simulated": {"enabled": True, "node": gpu_node(8192)["spec"]},
    "monitoring": {"serviceMonitor": True, "rules": True, "dashboard": True, "labels": {"a": "b"}},
    "criticalPodsQuota": True,
    "config": {
        "guard": {"webhook": True, "exemptNamespaces": ["monitoring", "123"]},
        "control": {"routeAllPods": True, "extenderPort": 7000, "preempt": False},
        "peers": {
            "schedulerNames": ["volcano"],
            "keepNodes": {"a.io/gpu": "on", "old": ""},
            "resourceNames": {"a.io/cards": "nvidia.com/gpu", "b.io/mib": "nvidia.com/gpumem"},
            "hami": {"memoryFactor": 1048576},
        },
        "claims": {"nvidiaClasses": False},
    },
}


class RenderError(Exception):
    pass


def render(values=None, *options, namespace="gpuallot"):
    command = [find_helm(), "template", "gpuallot", CHART, f"--namespace={namespace}", *options]
    result = subprocess.run(
        [*command, "--values=-"],
        input=json.dumps(values or {}),
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode:
        raise RenderError(result.stderr)
    return by_name(filter(None, yaml.load_all(result.stdout, yaml.CSafeLoader)))


def config_of(objects, program, tmp_path):
    (file := tmp_path / program).write_text(
        objects["ConfigMap", f"gpuallot-{program}"]["data"]["gpuallot.yaml"]
    )
    return read_config(file)


def pod_specs(objects):
    return {
        name: each["spec"]["template"]["spec"]
        for (kind, name), each in objects.items()
        if kind in ("DaemonSet", "Deployment")
    }


def host_mounts(spec):
    sources = {volume["name"]: volume.get("hostPath", {}).get("path") for volume in spec["volumes"]}
    return {m["mountPath"]: sources[m["name"]] for m in spec["containers"][0]["volumeMounts"]}
