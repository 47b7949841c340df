"""Learn, for one system call, that nothing in some folders has been touched."""

from collections.abc import Iterable
from pathlib import Path
from typing import Final

from asyncinotify import Inotify, Mask

_TOUCHES: Final = (
    (Mask.MODIFY | Mask.ATTRIB | Mask.CREATE | Mask.DELETE | Mask.MOVE)
    | Mask.DELETE_SELF
    | Mask.MOVE_SELF
)
# Each folder tells only once, so that a tenant who keeps writing to its own can't keep us busy.
_ONCE: Final = Mask.ONESHOT | Mask.EXCL_UNLINK


class Tripwire:
    """It sees no write through a mapping, nor a move of a folder above those that it watches."""

    def __init__(self) -> None:
        self._inotify: Inotify | None = None
        self._armed = False

    def arm(self, folders: Iterable[Path]) -> None:
        """Forget what has happened so far. Where a folder can't be watched, it stays tripped."""
        try:
            self._inotify = self._inotify or Inotify(sync_timeout=0)
            while self._inotify.sync_get():
                pass
            for folder in folders:
                self._inotify.add_watch(folder, _TOUCHES | _ONCE)
        except OSError:
            self._armed = False
        else:
            self._armed = True

    def tripped(self) -> bool:
        """Whether anything may have changed since `arm`."""
        self._armed = self._armed and self._inotify is not None and not self._inotify.sync_get()
        return not self._armed
