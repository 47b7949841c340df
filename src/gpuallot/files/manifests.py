"""Kubernetes objects from files: lists flattened, and GPUNodes checked."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from gpuallot.files.documents import Document, read_documents
from gpuallot.files.text import InputError, name_of, within_memory
from gpuallot.model import names
from gpuallot.model.cards import Card, GPUNode, GPUNodeSpec, NVLink
from gpuallot.model.partitions import tiled
from gpuallot.model.queue import Cards, Queue, QueueSpec
from gpuallot.model.text import closest, printable, quoted
from gpuallot.model.topology import Nic, Place

_TEXT_MAPS = ("annotations", "labels", "nodeSelector")
_LISTS: dict[str, type[msgspec.Struct]] = {
    "cards": Card,
    "partitioned": Card,
    "nics": Nic,
    "nvlinks": NVLink,
}


def read_objects(path: Path) -> Iterator[Document]:
    """A file's Kubernetes objects, one a document, each with a `kind`. Raises InputError."""
    with within_memory(name_of(path)):
        yield from _objects(read_documents(path))


def _objects(documents: list[Document]) -> Iterator[Document]:
    for document in documents:
        yield from _flatten(Document(document.place, _tidy(document.value)), None)


def refuse_misspelt_kind(document: Document, known: Sequence[str]) -> None:
    """Raise InputError if an object that is about to be passed over has a slip in its kind."""
    kind = document.value["kind"]
    if meant := closest(kind, known, cutoff=0.93):
        raise document.error(f"unknown kind; did you mean {meant}?")
    if not (kind.isascii() and kind.isalnum()):
        raise document.error("a kind has only ASCII letters and digits")


def to_gpu_node(document: Document) -> GPUNode:
    """The document as a GPUNode. Raises InputError, also for a misspelt key."""
    _refuse_other_version(document)
    _refuse_misspelling(document, document.value, GPUNode, "")
    spec = document.value.get("spec")
    if isinstance(spec, dict):
        _refuse_misspelling(document, spec, GPUNodeSpec, "spec.")
        for key, kind in _LISTS.items():
            items = spec.get(key)
            for index, item in enumerate(items if isinstance(items, list) else ()):
                path = f"spec.{key}[{index}]."
                _refuse_misspelling(document, item, kind, path)
                if isinstance(item, dict):
                    _refuse_misspelling(document, item.get("place"), Place, f"{path}place.")
    node = document.to(GPUNode)
    if not node.name:
        raise document.error("metadata.name is missing")
    # A closed node may have found no cards yet.
    if not (node.spec.closed or node.spec.on_demand or "cards" in (spec or {})):
        raise document.error("spec.cards is missing")
    return msgspec.structs.replace(node, spec=tiled(node.spec))


def is_our_queue(document: Document) -> bool:
    """Whether it is a Queue of gpuallot's. KAI and Volcano have kinds of that name."""
    version = str(document.value.get("apiVersion", names.API_VERSION))
    return document.value["kind"] == "Queue" and version.partition("/")[0] == names.GROUP


def to_queue(document: Document) -> Queue:
    """The document as a Queue. Raises InputError, also for a misspelt key."""
    _refuse_other_version(document)
    _refuse_misspelling(document, document.value, Queue, "")
    spec = document.value.get("spec")
    _refuse_misspelling(document, spec, QueueSpec, "spec.")
    for key in ("quota", "limit") if isinstance(spec, dict) else ():
        _refuse_misspelling(document, document.value["spec"].get(key), Cards, f"spec.{key}.")
    return document.to(Queue)


def _refuse_other_version(document: Document) -> None:
    version = document.value.get("apiVersion", names.API_VERSION)
    if version != names.API_VERSION:
        raise document.error(
            f"apiVersion {quoted(str(version))} is unknown; this release reads {names.API_VERSION}"
        )


def read_gpu_node(path: Path) -> GPUNode:
    """The one GPUNode of a file."""
    return only_gpu_node(read_documents(path), name_of(path))


def only_gpu_node(documents: list[Document], name: str) -> GPUNode:
    """The one GPUNode among the documents of the file `name`. Raises InputError."""
    nodes = [to_gpu_node(d) for d in _objects(documents) if d.value["kind"] == "GPUNode"]
    if len(nodes) != 1:
        raise InputError(f"{name}: expected one GPUNode, found {len(nodes)}")
    return nodes[0]


def _refuse_misspelling(
    document: Document, value: Any, kind: type[msgspec.Struct], path: str
) -> None:
    """`heathy: false` must not pass as healthy. Other keys may be a later release's."""
    known = [field.encode_name for field in msgspec.structs.fields(kind)]
    for key in value if isinstance(value, dict) else ():
        if key in known:
            continue
        if meant := closest(str(key), known, cutoff=0.8):
            raise document.error(f"{path}{key}: unknown key; did you mean {meant}?")


def _flatten(document: Document, item_kind: str | None) -> Iterator[Document]:
    value = document.value
    if isinstance(value, dict):
        # The API server's own lists, such as PodList, leave the kind off their items.
        kind = value.get("kind", item_kind)
        if not isinstance(kind, str) or not kind:
            raise document.error("not a Kubernetes object: it has no kind")
        if not kind.endswith("List"):
            metadata = value.get("metadata")
            name = metadata.get("name") if isinstance(metadata, dict) else None
            label = f"{printable(kind)} {quoted(str(name))}" if name else printable(kind)
            yield Document(f"{document.place}: {label}", {**value, "kind": kind})
            return
        value, item_kind = value.get("items", []), kind.removesuffix("List")
    if not isinstance(value, list):
        raise document.error(f"expected an object, found {quoted(str(value))}")
    for index, item in enumerate(value):
        yield from _flatten(Document(f"{document.place}: items[{index}]", item), item_kind)


def _tidy(value: Any, key: Any = None) -> Any:
    """Read a key with no value as absent, and an unquoted label or annotation as its text."""
    if isinstance(value, list):
        return [_tidy(item) for item in value if item is not None]
    if not isinstance(value, dict):
        return value
    if key in _TEXT_MAPS:
        return {
            str(k): v if isinstance(v, str | dict | list) else "" if v is None else str(v).lower()
            for k, v in value.items()
        }
    return {k: _tidy(v, k) for k, v in value.items() if v is not None}
