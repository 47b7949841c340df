"""The sockets of plugins, which outlive a plugin that is killed."""

import socket
from pathlib import Path


def is_dead(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except OSError as error:
            return isinstance(error, ConnectionRefusedError | FileNotFoundError)
    return False


def remove_dead_sockets(folder: Path, pattern: str) -> None:
    for path in filter(is_dead, folder.glob(pattern)):
        path.unlink(missing_ok=True)
