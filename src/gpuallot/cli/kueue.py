"""`gpuallot kueue`: the settings by which Kueue counts shares, and a queue that uses them."""

import json
from collections.abc import Iterator
from fractions import Fraction
from typing import Final

from gpuallot.dialects.kueue_quota import Measure, Rule, rules
from gpuallot.model import names
from gpuallot.model.peers import PeersConfig
from gpuallot.model.quantity import MIB

SHARED_MEMORY: Final = f"{names.GROUP}/shared-memory"
SHARED_COMPUTE: Final = f"{names.GROUP}/shared-compute"


def settings_text(peers: PeersConfig, *, card_bytes: int) -> str:
    """The key `resources` of Kueue's Configuration."""
    head = [
        "# For Kueue's Configuration. Take gpuallot's names out of excludeResourcePrefixes.",
        f"# A share that names a percent of memory counts as that of {_bytes(card_bytes)}.",
        "resources:",
        "  transformations:",
    ]
    entries = (line for rule in rules(peers) for line in _entry(rule, card_bytes))
    return "\n".join([*head, *entries, ""])


def queue_text(*, namespace: str, card_bytes: int) -> str:
    """A flavor and queues with four whole cards, and two cards' worth of shares."""
    return f"""\
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata: {{name: gpus}}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata: {{name: gpus}}
spec:
  namespaceSelector: {{}}
  resourceGroups:
  - coveredResources: [cpu, memory, {names.NVIDIA_GPU}, {SHARED_MEMORY}, {SHARED_COMPUTE}]
    flavors:
    - name: gpus
      resources:
      - {{name: cpu, nominalQuota: 96}}
      - {{name: memory, nominalQuota: 768Gi}}
      - {{name: {names.NVIDIA_GPU}, nominalQuota: 4}}
      - {{name: {SHARED_MEMORY}, nominalQuota: {_bytes(2 * card_bytes)}}}
      - {{name: {SHARED_COMPUTE}, nominalQuota: 200}}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata: {{name: gpus, namespace: {json.dumps(namespace)}}}
spec: {{clusterQueue: gpus}}
"""


def _entry(rule: Rule, card_bytes: int) -> Iterator[str]:
    yield f"  - input: {rule.resource}"
    yield "    strategy: Replace"
    if rule.multiply_by:
        yield f"    multiplyBy: {rule.multiply_by}"
    if rule.measure:
        output, amount = _output(rule.measure, rule.factor, card_bytes)
        yield f'    outputs: {{{output}: "{amount}"}}'


def _output(measure: Measure, factor: Fraction, card_bytes: int) -> tuple[str, str]:
    if measure is Measure.MEMORY:
        return SHARED_MEMORY, _bytes(int(factor * MIB))
    if measure is Measure.MEMORY_PERCENT:
        return SHARED_MEMORY, _bytes(int(factor) * (card_bytes // 100))
    return names.NVIDIA_GPU if measure is Measure.CARDS else SHARED_COMPUTE, str(factor)


def _bytes(count: int) -> str:
    for unit, size in (("Gi", 1024 * MIB), ("Mi", MIB)):
        if count % size == 0:
            return f"{count // size}{unit}"
    return str(count)
