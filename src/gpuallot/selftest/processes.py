"""The programs that checks start. None outlives its `with` block, and none can hang a check."""

import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Final

from gpuallot.selftest import FailedError

_PATIENCE_SECONDS: Final = 180
_LAST_WORDS: Final = 300


class Program:
    """A running program. If it fails, its methods raise FailedError with its last words."""

    def __init__(self, process: subprocess.Popen[str], errors: IO[bytes], name: str) -> None:
        self._process = process
        self._errors = errors
        self._name = name
        self._overdue = False

    def line(self) -> str:
        assert self._process.stdout
        line = self._process.stdout.readline()
        if not line:
            raise self._failure()
        return line.strip()

    def go_on(self, words: str = "") -> None:
        """Send it a line, which takes cuda-try past a `wait` step."""
        assert self._process.stdin
        try:
            os.write(self._process.stdin.fileno(), f"{words}\n".encode())
        except BrokenPipeError:
            raise self._failure() from None

    def finish(self) -> str:
        """The rest of its output."""
        assert self._process.stdin
        assert self._process.stdout
        self._process.stdin.close()
        output = self._process.stdout.read()
        if self._process.wait():
            raise self._failure(output)
        return output

    def heed_warnings(self) -> None:
        """The limiter says so when the driver hands a program a call that it doesn't know."""
        for line in self.error_lines():
            if line.startswith("gpuallot: ") and "not limited" in line:
                raise FailedError(line)

    def end(self) -> None:
        self._kill()
        self._process.wait()

    def give_up(self) -> None:
        self._overdue = True
        self._kill()

    def error_lines(self) -> list[str]:
        size = os.fstat(self._errors.fileno()).st_size
        text = os.pread(self._errors.fileno(), size, 0).decode(errors="replace")
        return text.strip().splitlines()

    def _kill(self) -> None:
        """With whatever it has started."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _failure(self, output: str = "") -> FailedError:
        status = self._process.wait()
        if self._overdue:
            return FailedError(f"{self._name} did not end in {_PATIENCE_SECONDS} s")
        if status < 0:
            return FailedError(f"{self._name} died: {signal.strsignal(-status)}")
        # nvidia-smi complains on its standard output.
        lines = self.error_lines() or output.strip().splitlines()[:1]
        words = lines[-1] if lines else f"{self._name} exited with {status}, and said nothing"
        return FailedError(words[:_LAST_WORDS])


@contextmanager
def started(command: Sequence[str | Path], env: Mapping[str, str]) -> Iterator[Program]:
    """Start a program, and kill it with all that it started when the block ends."""
    name = Path(command[0]).name
    with tempfile.TemporaryFile(dir=env["TMPDIR"]) as errors:
        try:
            # In a session of its own, so that one signal reaches its compilers and workers too.
            process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                errors="replace",
                start_new_session=True,
            )
        except OSError as error:
            raise FailedError(f"{command[0]} can't be started: {error.strerror}") from None
        program = Program(process, errors, name)
        timer = threading.Timer(_PATIENCE_SECONDS, program.give_up)
        timer.daemon = True
        with process:
            try:
                timer.start()
                yield program
            finally:
                timer.cancel()
                program.end()


def output_of(command: Sequence[str | Path], env: Mapping[str, str]) -> str:
    """Run a program to its end, and give its output. Raises FailedError."""
    with started(command, env) as program:
        return program.finish()
