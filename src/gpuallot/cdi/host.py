"""The host's files, as seen from an agent that may have them under a prefix."""

import errno
import os
import stat
from glob import glob
from pathlib import Path, PurePosixPath
from typing import Final

_MAX_LINKS: Final = 40
_ABSENT: Final = (errno.ENOENT, errno.ENOTDIR, errno.EBADF, errno.ELOOP)


class Host:
    """Takes and gives the host's own absolute paths."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def local(self, path: str) -> Path:
        """Where the agent finds a host path that has no links in it."""
        return self._root / path.lstrip("/")

    def resolve(self, path: str, within: str = "/") -> str | None:
        """Follow links as if `within` were the root, since a driver container's are absolute.

        `path` is relative to `within`. None where it doesn't exist.
        """
        done: list[str] = []
        rest = list(reversed(path.split("/")))
        # Plain strings and one call for each part, since the agent does this all day.
        links, base = 0, str(self.local(within)).rstrip("/")
        while rest:
            part = rest.pop()
            if part == "..":
                del done[-1:]
            elif part not in ("", "."):
                here = "/".join([base, *done, part])
                mode = _own_mode(here)
                if mode and stat.S_ISLNK(mode) and links < _MAX_LINKS:
                    links += 1
                    target = Path(here).readlink()
                    if target.is_absolute():
                        done.clear()
                    rest.extend(reversed(str(target).split("/")))
                elif mode and not stat.S_ISLNK(mode):
                    done.append(part)
                else:
                    return None
        return str(PurePosixPath(within, *done))

    def find(self, folder: str, pattern: str, within: str = "/") -> dict[str, str]:
        """The matching names in a folder, each with the path that it resolves to."""
        resolved = self.resolve(folder, within)
        if resolved is None:
            return {}
        # Unlike Path.glob, this keeps a link whose absolute target is only right on the host.
        names = sorted(glob(pattern, root_dir=self.local(resolved)))  # noqa: PTH207
        found = {name: self.resolve(f"{folder}/{name}", within) for name in names}
        return {name: path for name, path in found.items() if path}


def _own_mode(path: str) -> int | None:
    """Of a link itself. None where nothing is there. Raises OSError where that can't be seen."""
    try:
        return os.lstat(path).st_mode
    except ValueError:
        return None
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise
