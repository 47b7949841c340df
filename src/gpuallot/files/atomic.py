"""Replace a file so that a reader, or a crash, finds the old text or the new."""

import os
from contextlib import suppress
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """Does nothing where the file already holds `content`, so that watchers stay asleep."""
    with suppress(FileNotFoundError):
        if path.read_bytes() == content:
            return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(_draft_name(path.name))
    try:
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def remove_drafts(folder: Path, pattern: str) -> None:
    """What a killed writer left of files that match. Nobody may be writing one meanwhile."""
    for draft in folder.glob(_draft_name(pattern)):
        draft.unlink(missing_ok=True)


def _draft_name(name: str) -> str:
    # The suffix keeps a runtime from reading half a CDI spec.
    return f".{name}.tmp"
