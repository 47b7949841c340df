"""The GPUNode CRD. Its schema comes from the model, so the two can't drift apart."""

from typing import Any

import msgspec

from gpuallot.model import names
from gpuallot.model.cards import GPUNodeSpec


def gpu_node_crd() -> dict[str, Any]:
    schema = msgspec.json.schema(GPUNodeSpec)
    spec = _structural(schema, schema.pop("$defs"))
    version = {
        "name": names.API_VERSION.partition("/")[2],
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}},
        "additionalPrinterColumns": [
            {"name": "Model", "type": "string", "jsonPath": ".spec.cards[0].model"},
            {"name": "Closed", "type": "string", "jsonPath": ".spec.closed"},
            {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
        ],
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"gpunodes.{names.GROUP}"},
        "spec": {
            "group": names.GROUP,
            "scope": "Cluster",
            "names": {"kind": "GPUNode", "plural": "gpunodes", "singular": "gpunode"},
            "versions": [version],
        },
    }


def _structural(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """Kubernetes takes no references, and no unions with null."""
    if "$ref" in schema:
        return _structural(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if "anyOf" in schema:
        (option,) = (option for option in schema["anyOf"] if option.get("type") != "null")
        return _structural(option, definitions)
    result = {key: value for key, value in schema.items() if key not in ("title", "default")}
    if "pattern" in result:
        # Python's $ would let a final newline through; Go's doesn't, and Go has no \Z.
        result["pattern"] = result["pattern"].replace(r"\Z", "$")
    if "items" in result:
        result["items"] = _structural(result["items"], definitions)
    if "properties" in result:
        properties = result["properties"].items()
        result["properties"] = {name: _structural(p, definitions) for name, p in properties}
    return result
