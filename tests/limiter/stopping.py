import os
import signal
import subprocess
from contextlib import suppress

from gpuallot.sandbox.bare import CUDA_TRY


def stop(process, bare):
    """Stop it while it doesn't hold the simulated driver's lock, which all others need."""
    while True:
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        with suppress(subprocess.TimeoutExpired):
            subprocess.run([CUDA_TRY, "info"], env=bare, capture_output=True, check=True, timeout=2)
            return
        process.send_signal(signal.SIGCONT)
