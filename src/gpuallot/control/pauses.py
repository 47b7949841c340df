"""Keep the interpreter from holding up the scheduler's and the API server's calls."""

import gc
import sys
from typing import Final

_TURN_SECONDS: Final = 0.0005


def shorten_pauses() -> None:
    """Call this once the cluster has been read."""
    # A pass over a large cluster takes 0.2 s and finds nothing. What is let go is still freed.
    gc.collect()
    gc.freeze()
    # While a thread packs the accounts, the event loop waits a turn after each system call.
    sys.setswitchinterval(_TURN_SECONDS)
