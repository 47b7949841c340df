"""What looks like a request for a GPU, and is read by no dialect.

Nothing here is a refusal: such a name may be another program's, and its pod may need no GPU.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import islice
from typing import Final, TypeAlias

from gpuallot.dialects import DEMAND_ANNOTATIONS, RESOURCES, hami, is_resource, kai, volcano
from gpuallot.dialects.fields import annotation_field
from gpuallot.dialects.native import GANG_ANNOTATIONS
from gpuallot.dialects.nvidia import is_replica
from gpuallot.model import names
from gpuallot.model.claims import CLASS_PREFIX
from gpuallot.model.objects import Metadata
from gpuallot.model.pod import Pod
from gpuallot.model.text import closest, printable

# Whether some node has this resource.
Offered: TypeAlias = Callable[[str], bool]

# Only names that match are looked at. By the same pattern the API server decides to call the
# webhook, so it keeps to RE2.
SUSPECT: Final = "(?i)gpu|gup|cuda|nvidia|allot|hami[.]io|mig-([0-9]|dev|prof)|vram"

_SUSPECT: Final = re.compile(SUSPECT)
# Each costs a search for the nearest spelling, and a tenant can write thousands.
_MOST_KEYS: Final = 128
_SAYS_GPU: Final = re.compile("(?i)gpu|cuda|vram|mig-")
_SAYS_AMOUNT: Final = re.compile(
    "(?i)^gpus?($|[-_])|gpu[-_./]?(mem|core|compute|frac|share|request|limit)"
)
_NUMBER: Final = re.compile(r"\s*[0-9.]*[1-9][0-9.]*\s*[A-Za-z]{0,3}\s*")
_OTHER_VENDORS: Final = re.compile(
    r"(.*\.)?(amd|intel|huawei|cambricon|hygon|iluvatar|mthreads|metax-tech|enflame|birentech)"
    r"\.\w+/|.*/(amd|intel)|nvidia\.com/pgpu$"
)
# Where managers that share NVIDIA's cards keep their names: those that we replace, and others.
_MANAGERS: Final = re.compile(
    r"(?i)(.*\.)?(nvidia\.com|nvidia\.cdi\.k8s\.io|volcano\.sh|tencent\.com|aliyun\.com|"
    r"alibabacloud\.com|koordinator\.sh|run\.ai|kai\.scheduler|elasticgpu\.io|baidu\.com|"
    r"volcengine\.com|tensor-fusion\.ai|4pd\.io|hami\.io)/|runai[-/]"
)
_ONLY_GPUS: Final = (f"{names.GROUP}/", "hami.io/")
_NODE_LABEL: Final = re.compile(r"nvidia\.com/(gpu|cuda|mig|mps)\.")
# Managers write these on pods, or their own programs carry them, so a copied pod has them.
_NO_REQUEST: Final = re.compile(
    r"gpuallot\.io/(grant|terms|woken-at|nominated-node|about-control|ticket|agent|configuration)$"
    r"|gpuallot\.io/(evicting|planned-at|gang-of|ends-within|checkpointed-at)$"
    r"|(hami\.io|4pd\.io|volcano\.sh)/(bind-|.*(-time|-node|-ids|-ids-new|-index|-allocated|"
    r"-allocate|-allocations)$)|tencent\.com/(predicate-|gpu-assigned)|ALIYUN_COM_GPU_"
    r"|runai-(gpu-group|gpu$|allocated-|podgroup-|total-|current-)|run\.ai/reserve_|runai/shared-"
    r"|nvidia\.com/gpu-(driver-|operator)|nvidia\.cdi\.k8s\.io/container\."
    rf"|nvidia\.com/container\.[^.]+\.({'|'.join(kai.RECORDS)})$"
)
_ANNOTATIONS: Final = (
    *(key for key in DEMAND_ANNOTATIONS if key != names.TERMS),
    *GANG_ANNOTATIONS,
    hami.MODE,
    hami.WEIGHTS,
    volcano.MODE,
    volcano.GROUP_POLICY,
)
_LABELS: Final = (names.GANG, names.QUEUE)
_RESOURCES: Final = tuple(name for name in RESOURCES if name != names.TICKET)
_KAI_ENDINGS: Final = (*kai.SIZES, *kai.COMPUTES, kai.MODE)
_KAI_KEY: Final = re.compile(r"(?i).*/(containers?[.-])?(?P<name>[^.]+)\.(?P<ending>gpu.*)")
ASK: Final = f"ask with the limits {names.NVIDIA_GPU}, {names.MEMORY} or {names.COMPUTE}"


def unread(pod: Pod, asks: bool, renamed: Collection[str], offered: Offered) -> Iterator[str]:
    """A warning for each such thing in the pod. `asks` is whether it has a demand anyway."""
    if not _has_suspects(pod, renamed):
        return
    yield from _in_resources(pod, renamed, offered)
    # HAMi's annotations are for every vendor's cards.
    asks = asks or any(map(_OTHER_VENDORS.match, pod.resources_asked()))
    yield from _in_metadata(pod, asks, renamed)


def _has_suspects(pod: Pod, renamed: Collection[str]) -> bool:
    """Whether any key could earn a warning. One search settles it for most pods."""
    keys = [name for name in pod.resources_spelled() if not is_resource(name, renamed)]
    keys += pod.spec.resources.spelled
    keys += pod.spec.node_selector
    keys += pod.metadata.annotations
    keys += pod.metadata.labels
    return _SUSPECT.search(" ".join(keys)) is not None


def _in_resources(pod: Pod, renamed: Collection[str], offered: Offered) -> Iterator[str]:
    for field, index, container in pod.containers():
        resources = container.resources
        for name in _suspects(resources.spelled):
            if is_resource(name, renamed) or str(resources.spelled[name]) == "0":
                continue
            if why := _of_resource(name, offered(name)):
                side = "limits" if name in resources.limits else "requests"
                yield f"spec.{field}[{index}].resources.{side}[{printable(name)}] {why}"
    for name in _suspects(pod.spec.resources.spelled):
        yield f"spec.resources[{printable(name)}] is not read: only a container can ask for a GPU"


def _in_metadata(pod: Pod, asks: bool, renamed: Collection[str]) -> Iterator[str]:
    annotations, labels = pod.metadata.annotations, pod.metadata.labels
    # Some charts repeat what a pod asks for, as a note.
    spelled = pod.resources_asked()
    for key in _suspects(annotations.keys() - spelled):
        if why := _of_annotation(key, annotations[key], asks, renamed):
            yield f"{annotation_field(key)} {why}"
    for key in _suspects(labels.keys() - spelled - annotations.keys()):
        if why := _of_label(key, labels[key], renamed):
            yield f"metadata.labels[{printable(key)}] {why}"
    for key in filter(_is_annotation, _suspects(pod.spec.node_selector)):
        if key not in kai.ANNOTATIONS:
            yield f"spec.nodeSelector[{printable(key)}] is not read: it is an annotation of the pod"


def left_outside(workload: Metadata, pods: Collection[Pod]) -> Iterator[str]:
    """A sentence for each annotation that a workload has, where its pods should."""
    for key in filter(_is_annotation, _suspects(workload.annotations)):
        if pods and all(key not in pod.metadata.annotations for pod in pods):
            yield (
                f"{annotation_field(key)} is on the workload, where it has no effect; "
                "move it to the pod template's metadata"
            )
    if names.GANG in workload.labels and any(names.GANG not in p.metadata.labels for p in pods):
        yield (
            f"metadata.labels[{names.GANG}] is on the workload, where it has no effect; "
            "move it to the pod template's metadata"
        )


def is_unread_gpu(resource: str, renamed: Collection[str]) -> bool:
    """For a resource that some node offers: whether it seems to count NVIDIA's cards."""
    return not is_resource(resource, renamed) and _of_resource(resource, True) is not None


def _suspects(keys: Iterable[str]) -> Iterator[str]:
    return islice(sorted(filter(_SUSPECT.search, keys)), _MOST_KEYS)


def _is_annotation(key: str) -> bool:
    match = _KAI_KEY.fullmatch(key)
    if match and match["ending"] in _KAI_ENDINGS:
        return key == kai.key_of(match["name"], match["ending"])
    return key in _ANNOTATIONS


def _of_resource(name: str, is_offered: bool) -> str | None:
    if _is_annotation(name):
        return "is not read: it is an annotation of the pod, not a resource"
    if _OTHER_VENDORS.match(name) or (is_offered and is_replica(name)):
        return None
    if name.startswith(CLASS_PREFIX):
        cause = "names a class, which only Kubernetes 1.36 and later serve; write a ResourceClaim"
        return None if is_offered else cause
    if is_replica(name):
        return "is offered by no node; only those whose kubelet decides have replicas"
    is_managers = _MANAGERS.match(name) and _SAYS_GPU.search(name)
    # As for a NIC, or for a card that is passed through to a virtual machine.
    if is_offered and not is_managers:
        return None
    meant = _meant(name, _RESOURCES)
    advice = f"did you mean {meant}?" if meant else f"{ASK}."
    return f"is not read; {advice} If it was renamed, list it in peers.resourceNames"


def _of_annotation(key: str, value: str, asks: bool, renamed: Collection[str]) -> str | None:
    if not _is_annotation(key):
        if key in (hami.OPT_OUT[0], *_LABELS):
            return "is not read: it is a label"
        return _of_unknown(key, value, renamed)
    if asks or key in GANG_ANNOTATIONS or value.strip() == "0":
        return None
    if key == kai.MEMORY and not re.fullmatch(kai.MIB_PATTERN, value):
        return 'is not read: it takes MiB with no suffix, such as "4096"'
    return "has no effect: no container asks gpuallot for a card"


def _of_label(key: str, value: str, renamed: Collection[str]) -> str | None:
    if _is_annotation(key):
        return "is not read: it is an annotation, not a label"
    if key in _LABELS:
        return None
    if key.startswith(_ONLY_GPUS) and (meant := _meant(key, _LABELS)):
        return f"is not read; did you mean the label {meant}?"
    # Most labels only tag a pod, whatever their name.
    is_request = key.startswith(_ONLY_GPUS) or _NUMBER.fullmatch(value) or _NODE_LABEL.match(key)
    return _of_unknown(key, value, renamed) if is_request and key != hami.OPT_OUT[0] else None


def _of_unknown(key: str, value: str, renamed: Collection[str]) -> str | None:
    if _NO_REQUEST.match(key) or _OTHER_VENDORS.match(key) or value.strip() == "0":
        return None
    if key in (*_RESOURCES, *renamed) or re.match(f"{names.MIG_PREFIX}[0-9]", key):
        return "is not read: it is a resource, and belongs in a container's resources.limits"
    if _NODE_LABEL.match(key):
        return "is not read: it is a label of Nodes, and belongs in spec.nodeSelector"
    if "limit" in key and (key.startswith(kai.AMOUNTS) or "kai.sch" in key or "runai" in key):
        return f"has no effect: {kai.NO_GROWTH}"
    return _of_misspelt(key, value)


def _of_misspelt(key: str, value: str) -> str | None:
    if meant := _meant_for_container(key) or _meant(key, _ANNOTATIONS):
        return f"is not read; did you mean the annotation {meant}?"
    if meant := _meant(key, _RESOURCES):
        return f"is not read; did you mean {meant}, in a container's resources.limits?"
    if key.startswith(kai.PREFIX):
        return f"is not read; such a key ends in one of {', '.join((*kai.SIZES, *kai.COMPUTES))}"
    if _SAYS_AMOUNT.search(key) and _NUMBER.fullmatch(value):
        return f"is not read; {ASK}"
    says_gpu = _SAYS_GPU.search(key.rpartition("/")[2])
    is_managers = key.startswith(_ONLY_GPUS) or (says_gpu and _MANAGERS.match(key))
    return "is not read by gpuallot, and has no effect" if is_managers else None


def _meant_for_container(key: str) -> str | None:
    match = _KAI_KEY.fullmatch(key)
    ending = match and closest(match["ending"], _KAI_ENDINGS, 0.85)
    return kai.key_of(match["name"], ending) if match and ending else None


@lru_cache(maxsize=1024)
def _meant(key: str, known: tuple[str, ...]) -> str | None:
    """Domains are compared apart, since a long one in common makes any two names look alike."""
    if key.lower().startswith(names.MIG_PREFIX) and key != key.lower():
        return key.lower()
    domain, _, name = key.rpartition("/")
    by_domain: dict[str, dict[str, str]] = {}
    for each in known:
        of, _, rest = each.rpartition("/")
        by_domain.setdefault(of, {})[rest] = each
    near = closest(domain, list(by_domain), 0.7)
    meant = None if near is None else _nearest(name, by_domain[near])
    if meant:
        return meant
    # The right name with another manager's domain, or with none.
    if domain and not (near or _MANAGERS.match(key)):
        return None
    # Volcano's names are phrases that others use in other units.
    rivals = (each for each in known if not (domain and each.startswith("volcano.sh/")))
    every = (each for each in rivals if each.rpartition("/")[2] == name.lower())
    return next(every, None) if domain or name.lower() != "gpu" else None


def _nearest(name: str, known: Mapping[str, str]) -> str | None:
    swapped = next((each for each in known if sorted(each) == sorted(name.lower())), None)
    meant = swapped or closest(name, list(known), 0.75)
    return known[meant] if meant else None
