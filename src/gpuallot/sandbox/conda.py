"""Install packages from conda-forge, with no conda on the machine."""

import asyncio
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from gpuallot.files.documents import read_documents
from gpuallot.sandbox import SandboxError
from gpuallot.sandbox.progress import download_bar


def install(packages: Sequence[str], prefix: Path) -> None:
    with download_bar(prefix.name) as report, TemporaryDirectory(dir=prefix.parent) as scratch:
        try:
            asyncio.run(_install(packages, prefix, Path(scratch), report))
        # rattler's errors have no common base.
        except Exception as error:
            raise SandboxError(
                f"can't fetch {prefix.name} from conda-forge, and it is not on PATH: {error}"
            ) from error


async def _install(
    packages: Sequence[str], prefix: Path, scratch: Path, report: Callable[[int, int], None]
) -> None:
    # Late, because it is slow to import and only a first run needs it.
    import rattler

    # pixi's settings hold mirrors, proxies and certificates, in rattler's own format.
    config = rattler.Config.load_from_default_locations("pixi")
    records = await rattler.solve(
        [_channel()],
        packages,
        gateway=rattler.Gateway.from_config(config, cache_dir=scratch),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    total = sum(record.size or 0 for record in records)
    done: dict[int, int] = {}

    class Reporter(rattler.InstallerReporter):
        def on_download_start(self, cache_entry: int) -> int:
            done[index := len(done)] = 0
            return index

        def on_download_progress(self, download_idx: int, progress: int, _: int | None) -> None:
            done[download_idx] = progress
            report(sum(done.values()), total)

    reporter = Reporter()  # type: ignore[abstract]  # The other hooks may stay empty.
    await rattler.install(records, prefix, scratch, reporter=reporter, config=config)
    report(total, total)


def _channel() -> str:
    """conda-forge, through the mirror that conda or mamba on this machine would use."""
    alias = os.environ.get("CONDA_CHANNEL_ALIAS") or os.environ.get("MAMBA_CHANNEL_ALIAS")
    for path in (Path.home() / ".mambarc", Path.home() / ".condarc", Path("/etc/conda/.condarc")):
        for document in read_documents(path) if path.is_file() else ():
            settings = document.to(dict[str, object])
            custom = settings.get("custom_channels")
            own = custom.get("conda-forge") if isinstance(custom, dict) else None
            alias = alias or str(own or settings.get("channel_alias") or "")
    return f"{alias.rstrip('/')}/conda-forge" if alias else "conda-forge"
