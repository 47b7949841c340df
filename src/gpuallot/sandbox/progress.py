"""The progress bar of a download."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn


@contextmanager
def download_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes the bytes done and the bytes in all."""
    columns = TextColumn("Fetching {task.description:30}"), BarColumn(24), DownloadColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        task = progress.add_task(label, total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)
