"""Write the data that the chart takes from gpuallot's code: `chart.py [FOLDER]`."""

import json
import sys
from importlib.resources import files
from pathlib import Path

import msgspec
import yaml

from gpuallot import __version__
from gpuallot.dialects import DEMAND_ANNOTATIONS, RESOURCES, hami, injector, kai
from gpuallot.dialects.advice import NO_CARDS
from gpuallot.dialects.classes import KNOWN_CLASSES
from gpuallot.dialects.gangs import members, spelling
from gpuallot.dialects.gangs.kinds import KINDS
from gpuallot.dialects.kueue_quota import CORRECTION_NAMES
from gpuallot.dialects.unread import SUSPECT
from gpuallot.install.crd import (
    gpu_account_crd,
    gpu_node_crd,
    gpu_report_crd,
    gpu_usage_crd,
    queue_crd,
)
from gpuallot.install.names import NODE_GROUP
from gpuallot.model.claims import CARD_DRIVERS, CLASS_PREFIX, NVIDIAS_DEVICE
from gpuallot.model.config import Config, Tickets
from gpuallot.model.published import in_full
from gpuallot.model.tickets import TICKET_DRIVER
from gpuallot.scheduling.queues.usage import KUEUE_LABELS

CHART = Path(__file__).parents[1] / "chart"
NOTE = "Written by `make generate`."


def names():
    """What the webhooks, the policies and the scheduler must know of the dialects and of DRA."""
    opt_out_key, opt_out_value = hami.OPT_OUT
    return {
        "resources": RESOURCES,
        "kueueCorrections": sorted(CORRECTION_NAMES),
        "demandAnnotations": DEMAND_ANNOTATIONS,
        "injectorPattern": injector.KEY_PATTERN,
        "suspectPattern": SUSPECT,
        "noCards": NO_CARDS,
        "hami": {"optOut": {"key": opt_out_key, "value": opt_out_value}},
        "kai": {
            "scheduler": kai.SCHEDULER,
            "fraction": kai.FRACTION,
            "memory": kai.MEMORY,
            "distinct": kai.DISTINCT,
            "mibPattern": kai.MIB_PATTERN,
            "containerPrefix": kai.PREFIX,
            "keyPattern": kai.KEY_PATTERN,
            "sizePattern": kai.SIZE_PATTERN,
        },
        "gangs": gangs(),
        "queues": {
            "labels": spelling.QUEUE_LABELS,
            "annotations": spelling.QUEUE_ANNOTATIONS,
            "kueuesMarks": KUEUE_LABELS,
        },
        "classResources": [CLASS_PREFIX + name for name in KNOWN_CLASSES],
        "cardDrivers": CARD_DRIVERS,
        "claimDrivers": [TICKET_DRIVER, *CARD_DRIVERS],
        "nvidiaDevicePattern": NVIDIAS_DEVICE,
        "nodeGroup": NODE_GROUP,
    }


def gangs():
    """What makes a pod without GPUs a member, and by API group the kinds that describe gangs."""
    kinds = {}
    for each in KINDS.values():
        kinds.setdefault(each.api_group, []).append(each.plural)
    return {
        "labels": sorted(members.LABELS),
        "annotations": sorted(members.ANNOTATIONS),
        "kueueFast": spelling.KUEUE_FAST,
        "kueueParent": spelling.KUEUE_PARENT,
        "ownerLabels": [
            spelling.JOB_SET_NAME,
            spelling.LWS_NAME,
            spelling.KUBEFLOW_NAME,
            spelling.RAY_NAME,
        ],
        "kinds": kinds,
    }


def schema_of(value, special, path=""):
    """A value's default gives its type. Maps with keys take no others, unless they are special."""
    if path in special:
        return special[path]
    if isinstance(value, dict) and value:
        known = {k: schema_of(v, special, f"{path}.{k}".lstrip(".")) for k, v in value.items()}
        return {"type": "object", "properties": known, "additionalProperties": False}
    kinds = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer"}
    return {"type": kinds[type(value)]} | ({"minimum": 1} if type(value) is int else {})


def values_schema():
    # Go has no \Z, and its $ means the same.
    config = json.loads(json.dumps(msgspec.json.schema(Config)).replace(r"\\Z", "$"))
    definitions = config.pop("$defs")
    amount = {"type": ["integer", "string"], "minimum": 0, "pattern": "^[0-9]+%$"}
    resources = ("agent", "control", "scheduler", "mps", "simulated", "selftest")
    special = {
        "config": config,
        "tickets": {"enum": list(Tickets)},
        "image.pullPolicy": {"enum": ["Always", "IfNotPresent", "Never"]},
        "certificate.source": {"enum": ["control", "cert-manager", "secret"]},
        "agent.maxUnavailable": amount,
        "monitoring.dashboardLabels": {"type": "object"},
        **{f"{name}.resources": {"type": "object"} for name in resources},
    }
    schema = schema_of(yaml.safe_load((CHART / "values.yaml").read_text()), special)
    # Helm adds this one to a subchart's values.
    schema["properties"]["global"] = {"type": "object"}
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "$comment": NOTE}
    text = json.dumps(head | schema | {"definitions": definitions}, indent=1)
    return text.replace("#/$defs/", "#/definitions/") + "\n"


def description():
    return {
        "apiVersion": "v2",
        "name": "gpuallot",
        "description": "One GPU manager for Kubernetes",
        "version": __version__,
        "appVersion": __version__,
        "kubeVersion": ">=1.31.0-0",
    }


def as_yaml(value):
    # By way of JSON, so that a part that occurs twice doesn't become an alias.
    return f"# {NOTE}\n{yaml.safe_dump(json.loads(json.dumps(value)), sort_keys=False)}"


def generated():
    monitoring = files("gpuallot") / "install" / "monitoring"
    rules = yaml.safe_load((monitoring / "alerts.yaml").read_text())
    dashboard = json.loads((monitoring / "dashboard.json").read_text())
    crds = [gpu_node_crd(), gpu_report_crd(), queue_crd(), gpu_account_crd(), gpu_usage_crd()]
    return {
        "Chart.yaml": as_yaml(description()),
        "values.schema.json": values_schema(),
        "generated/crds.yaml": as_yaml(crds),
        "generated/defaults.yaml": as_yaml(in_full(Config())),
        "generated/names.yaml": as_yaml(names()),
        "generated/alerts.json": json.dumps(rules) + "\n",
        "generated/dashboard.json": json.dumps(dashboard) + "\n",
    }


if __name__ == "__main__":
    for name, content in generated().items():
        path = Path(sys.argv[1] if sys.argv[1:] else CHART, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
