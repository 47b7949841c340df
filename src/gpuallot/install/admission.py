"""When the API server calls the webhook, and the policy by which it protects grants itself."""

import base64
import json
from typing import Any, Final

from gpuallot.dialects import DEMAND_ANNOTATIONS, RESOURCES
from gpuallot.dialects.injector import KEY_PATTERN
from gpuallot.install.access import AGENT, CONTROL, username
from gpuallot.model import names
from gpuallot.model.config import Config

_API: Final = "admissionregistration.k8s.io/v1"
_GRANT: Final = json.dumps(names.GRANT)
_IS_INJECTOR_KEY: Final = f"k.matches('{KEY_PATTERN}')"
_IS_MIG: Final = f"k.startsWith('{names.MIG_PREFIX}') && !k.endsWith('{names.SHARED_SUFFIX}')"


def _names_gpus(side: str) -> str:
    # A zero asks for nothing, except under our own names, where it may be a mistake to refuse.
    zero_is_nothing = [name for name in RESOURCES if name not in (names.MEMORY, names.COMPUTE)]
    return (
        f"has(c.resources.{side}) && c.resources.{side}.exists(k, "
        f"(k in {json.dumps(zero_is_nothing)} || {_IS_MIG}) ? string(c.resources.{side}[k]) != '0' "
        f": k.startsWith('{names.GROUP}/'))"
    )


def _annotations(of: str) -> str:
    return f"({of} != null && has({of}.metadata.annotations) ? {of}.metadata.annotations : {{}})"


_ASKS_FOR_GPUS: Final = " || ".join(
    f"has(object.spec.{field}) && object.spec.{field}.exists(c, has(c.resources) && "
    f"({_names_gpus('limits')} || {_names_gpus('requests')}))"
    for field in ("containers", "initContainers")
)


def _rule(operation: str, *resources: str) -> dict[str, Any]:
    return {
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "operations": [operation],
        "resources": list(resources),
    }


def webhooks(config: Config, url: str, ca_pem: bytes) -> dict[str, Any]:
    def hook(name: str) -> dict[str, Any]:
        return {
            "name": f"{name}.{names.GROUP}",
            "clientConfig": {"url": f"{url}/{name}", "caBundle": base64.b64encode(ca_pem).decode()},
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            # Another webhook may add a container after us.
            "reinvocationPolicy": "IfNeeded",
        }

    # The API server evaluates this itself, so other pods never wait for us.
    concerns_us = f"{_GRANT} in {_annotations('object')} || {_ASKS_FOR_GPUS}"
    demand = hook("demand") | {
        "rules": [_rule("CREATE", "pods")],
        "matchConditions": [{"name": "asks-for-gpus", "expression": concerns_us}],
        "failurePolicy": "Fail",
    }
    exempt = f"request.namespace in {json.dumps(config.guard.exempt_namespaces)}"
    guard = hook("guard") | {
        "rules": [_rule("CREATE", "pods"), _rule("UPDATE", "pods/ephemeralcontainers")],
        "matchConditions": [{"name": "not-exempt", "expression": f"!({exempt})"}],
        "failurePolicy": "Ignore",
        "timeoutSeconds": 2,
    }
    return {
        "apiVersion": _API,
        "kind": "MutatingWebhookConfiguration",
        "metadata": {"name": "gpuallot"},
        "webhooks": [demand, guard] if config.guard.webhook else [demand],
    }


def grant_policy(namespace: str) -> list[dict[str, Any]]:
    """A Binding's annotations are copied to its pod, so Bindings are covered too."""
    protected = f"(k in {json.dumps([names.GRANT, *DEMAND_ANNOTATIONS])} || {_IS_INJECTOR_KEY})"
    changed = (
        f"variables.new.filter(k, !(k in variables.old) && {protected}) + variables.old.filter(k, "
        f"(!(k in variables.new) || variables.new[k] != variables.old[k]) && {protected})"
    )
    writer = (
        f"request.kind.kind == 'Binding' ? '{username(namespace, CONTROL)}' : "
        f"request.operation == 'UPDATE' ? '{username(namespace, AGENT)}' : '-'"
    )
    concerned = " || ".join(
        f"{_annotations(of)}.exists(k, {protected})" for of in ("object", "oldObject")
    )
    policy = {
        "failurePolicy": "Fail",
        "matchConstraints": {
            "resourceRules": [
                _rule("CREATE", "pods", "pods/binding", "bindings"),
                _rule("UPDATE", "pods", "pods/status"),
            ]
        },
        "matchConditions": [{"name": "has-our-annotations", "expression": concerned}],
        "variables": [
            {"name": "new", "expression": _annotations("object")},
            {"name": "old", "expression": _annotations("oldObject")},
            {"name": "changed", "expression": changed},
            {"name": "writer", "expression": writer},
        ],
        "validations": [
            {
                "expression": f"!({_GRANT} in variables.changed && {_GRANT} in variables.old)",
                "message": f"{names.GRANT} never changes; create a new pod to get other cards",
                "reason": "Forbidden",
            },
            {
                "expression": f"!({_GRANT} in variables.changed) || "
                "request.userInfo.username == variables.writer",
                "message": f"only gpuallot may write {names.GRANT}",
                "reason": "Forbidden",
            },
            {
                "expression": f"!variables.changed.exists(k, k != {_GRANT}) || "
                "request.kind.kind == 'Pod' && "
                f"(request.operation == 'CREATE' || !({_ASKS_FOR_GPUS}))",
                "messageExpression": f"variables.changed.filter(k, k != {_GRANT})[0] + "
                "' is part of the GPU demand, which is fixed when the pod is created'",
                "reason": "Forbidden",
            },
        ],
    }
    binding = {"policyName": "gpuallot-grants", "validationActions": ["Deny"]}
    return [
        {"apiVersion": _API, "kind": kind, "metadata": {"name": "gpuallot-grants"}, "spec": spec}
        for kind, spec in (
            ("ValidatingAdmissionPolicy", policy),
            ("ValidatingAdmissionPolicyBinding", binding),
        )
    ]
