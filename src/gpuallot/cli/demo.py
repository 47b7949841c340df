"""`gpuallot demo`: check the input, then start the sandbox or say why it can't start."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gpuallot.cli.plans import show_plan
from gpuallot.cli.ui import listen
from gpuallot.files.config import read_config
from gpuallot.files.documents import read_documents
from gpuallot.files.manifests import read_gpu_node
from gpuallot.files.text import InputError
from gpuallot.model.config import Tickets
from gpuallot.sandbox import FAILED, SandboxError, examples
from gpuallot.sandbox.launch import launch, missing_privilege
from gpuallot.sandbox.mig import check_instances
from gpuallot.sandbox.settings import Settings


def run_demo(
    command: Sequence[str],
    *,
    node_file: Path | None,
    config_file: Path | None,
    containerd: str | None,
    feature_gates: str,
    scheduler_file: Path | None,
    keep_logs: Path | None,
    tickets: str | None,
    install: bool,
    page_port: int | None,
) -> int:
    """Run the command, or else the tour, in a private cluster, and give its exit status.

    With `page_port`, the page is served there, and a scene of three teams takes the tour's place.
    """
    has_page = page_port is not None
    if has_page and not install:
        raise InputError("--ui needs gpuallot in the cluster, so it can't go with --no-install")
    if not install and not command:
        raise InputError("the tour needs gpuallot; with --no-install, give a command after --")
    node_file = node_file or examples() / ("ui/node.yaml" if has_page else "node.yaml")
    node, config = read_gpu_node(node_file).spec, read_config(config_file)
    if tickets:
        config = replace(config, claims=replace(config.claims, tickets=Tickets(tickets)))
    if not node.cards:
        raise InputError(f"{node_file}: the GPUNode has no cards to simulate")
    try:
        check_instances(node)
    except InputError as error:
        raise InputError(f"{node_file}: {error}") from None
    settings = Settings(
        node=node,
        config=replace(config, shares_per_card=node.shares_per_card or config.shares_per_card),
        command=tuple(command),
        feature_gates=feature_gates,
        scheduler_config=_one_object(scheduler_file) if scheduler_file else {},
        keep_logs=str(keep_logs.absolute()) if keep_logs else None,
        install=install,
        page_socket=None if page_port is None else listen(page_port).detach(),
    )
    try:
        problem = missing_privilege()
        if not problem:
            return launch(settings, int(containerd) if containerd else None)
        if command or has_page:
            raise SandboxError(problem)
    except SandboxError as error:
        print(f"gpuallot: {error}", file=sys.stderr)
        return FAILED
    print(f"{problem.capitalize()}.\nHere are the tour's examples through `gpuallot plan` instead.")
    for name in ("tkestack.yaml", "no-gpu.yaml"):
        print(f"\n$ gpuallot plan {node_file.name} {name}")
        show_plan([node_file, examples() / name], settings.config)
    return 0


def _one_object(path: Path) -> dict[str, Any]:
    documents = read_documents(path)
    if len(documents) != 1:
        raise InputError(f"{path}: expected one document, found {len(documents)}")
    return documents[0].to(dict[str, Any])
