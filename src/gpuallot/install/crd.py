"""The CRDs. Their schemas come from the model, so the two can't drift apart."""

from collections.abc import Iterable
from typing import Any, Final

import msgspec

from gpuallot.model import names
from gpuallot.model.cards import GPUNodeSpec, GPUNodeStatus
from gpuallot.model.queue import QueueSpec, QueueStatus
from gpuallot.model.report import GPUReportSpec
from gpuallot.model.stored_use import GPUAccountSpec, GPUUsageSpec

_RULES: Final = "x-kubernetes-validations"


def gpu_node_crd() -> dict[str, Any]:
    columns = (
        ("Model", "string", ".spec.cards[0].model"),
        ("MiB", "integer", ".spec.cards[0].memoryMiB"),
        ("Cards", "integer", ".status.cards"),
        ("Healthy", "integer", ".status.healthy"),
        ("Cordoned", "integer", ".status.cordoned"),
        ("Driver", "string", ".spec.driverVersion"),
        ("Closed", "string", ".spec.closed"),
        ("Age", "date", ".metadata.creationTimestamp"),
    )
    return _crd("GPUNode", {"spec": GPUNodeSpec, "status": GPUNodeStatus}, columns)


def gpu_report_crd() -> dict[str, Any]:
    return _crd("GPUReport", {"spec": GPUReportSpec}, [("Written", "date", ".spec.writtenAt")])


def gpu_account_crd() -> dict[str, Any]:
    columns = (
        ("Version", "integer", ".spec.version"),
        ("Age", "date", ".metadata.creationTimestamp"),
    )
    return _crd("GPUAccount", {"spec": GPUAccountSpec}, columns)


def gpu_usage_crd() -> dict[str, Any]:
    crd = _crd("GPUUsage", {"spec": GPUUsageSpec}, [("Written", "date", ".spec.writtenAt")])
    crd["spec"]["scope"] = "Namespaced"
    return crd


def queue_crd() -> dict[str, Any]:
    columns = (
        ("Parent", "string", ".spec.parent"),
        ("Quota", "number", ".status.quota"),
        ("Limit", "number", ".spec.limit.cards"),
        ("Granted", "number", ".status.granted"),
        ("Borrowed", "number", ".status.borrowed"),
        ("Waiting", "integer", ".status.waiting"),
        ("Valid", "string", '.status.conditions[?(@.type=="Valid")].status'),
        ("Age", "date", ".metadata.creationTimestamp"),
    )
    crd = _crd("Queue", {"spec": QueueSpec, "status": QueueStatus}, columns)
    # KAI and Volcano have a Queue too, and kubectl takes `queue` for any one of the three.
    crd["spec"]["names"]["shortNames"] = ["gpuqueue", "gpuqueues"]
    (version,) = crd["spec"]["versions"]
    version["subresources"] = {"status": {}}
    schema = version["schema"]["openAPIV3Schema"]
    schema["required"] = ["spec"]
    schema[_RULES] = [
        _rule("size(self.metadata.name) <= 63", "a name over 63 characters fits in no pod's label"),
        _rule(
            "!has(self.spec.parent) || self.spec.parent != self.metadata.name",
            "a queue can't be its own parent",
        ),
    ]
    spec = schema["properties"]["spec"]
    # With optional values in place of has(), the API server can't bound a loop, and refuses it.
    in_all = "!has(self.limit) || !has(self.limit.cards)"
    limits = "self.limit.models"
    by_model = f"!has(self.limit) || !has({limits})"
    each_model = "!has(self.quota.models) || self.quota.models.all(m, {})".format
    spec[_RULES] = [
        _rule(
            f"{in_all} || !has(self.quota.cards) || self.quota.cards <= self.limit.cards",
            "limit.cards is under quota.cards",
        ),
        _rule(
            f"{in_all} || " + each_model("self.quota.models[m] <= self.limit.cards"),
            "limit.cards is under a model's quota",
        ),
        _rule(
            f"{by_model} || "
            + each_model(f"!(m in {limits}) || self.quota.models[m] <= {limits}[m]"),
            "a model's limit is under its quota",
        ),
    ]
    # The API server rounds a schema's minimum down when the value is a whole number.
    weight = spec["properties"]["weight"]
    weight[_RULES] = [
        _rule(f"self >= {weight['minimum']}", f"must be at least {weight['minimum']}")
    ]
    for part in ("quota", "limit"):
        spec["properties"][part][_RULES] = [
            _rule("has(self.cards) || has(self.models)", "give cards, models or both")
        ]
    return crd


def _rule(rule: str, message: str) -> dict[str, str]:
    return {"rule": rule, "message": message}


def _crd(
    kind: str, parts: dict[str, type], columns: Iterable[tuple[str, str, str]]
) -> dict[str, Any]:
    schemas = {name: msgspec.json.schema(part) for name, part in parts.items()}
    properties = {name: _structural(each, each.pop("$defs")) for name, each in schemas.items()}
    version = {
        "name": names.API_VERSION.partition("/")[2],
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": {"type": "object", "properties": properties}},
        "additionalPrinterColumns": [
            {"name": name, "type": type_, "jsonPath": path} for name, type_, path in columns
        ],
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.{names.GROUP}"},
        "spec": {
            "group": names.GROUP,
            "scope": "Cluster",
            "names": {"kind": kind, "plural": f"{kind.lower()}s", "singular": kind.lower()},
            "versions": [version],
        },
    }


def _structural(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """The schema as Kubernetes takes it: with no references, and no unions with null."""
    if "$ref" in schema:
        return _structural(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if "anyOf" in schema:
        (option,) = (option for option in schema["anyOf"] if option.get("type") != "null")
        return _structural(option, definitions)
    result = {key: value for key, value in schema.items() if key not in ("title", "default")}
    if result.pop("contentEncoding", None):
        result["format"] = "byte"
    if "enum" in result:
        result["type"] = "string"
    if "pattern" in result:
        # Python's $ would let a final newline through; Go's doesn't, and Go has no \Z.
        result["pattern"] = result["pattern"].replace(r"\Z", "$")
    for key in ("items", "additionalProperties"):
        if isinstance(result.get(key), dict):
            result[key] = _structural(result[key], definitions)
    if "properties" in result:
        properties = result["properties"].items()
        result["properties"] = {name: _structural(p, definitions) for name, p in properties}
    return result
