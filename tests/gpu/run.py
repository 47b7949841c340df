#!/usr/bin/env python3
"""Run tests/gpu on a machine with a GPU and no network: `python3 tests/gpu/run.py [PYTEST FLAGS]`.

It needs nothing installed, only the files that `scripts/pack_gpu_tests.py` lists. The frameworks
that it tries are those of the Python that runs it. It fails if the tests only skip.

`run.py -- WORDS` gives the words to a Python that has gpuallot instead, as in
`run.py -- -m gpuallot selftest` or `run.py -- bench/limiter.py --real`.
"""

import importlib.util
import os
import platform
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path
from xml.etree import ElementTree

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
# The limiter's matter most, and a machine's time may run out.
FIRST = ["test_limiter.py", "test_real_driver.py"]
PACK = "scripts/pack_gpu_tests.py"


def packages_file(version, machine):
    return ROOT / f"build/gpu/packages-{version}-{machine}.zip"


def own_python(folder):
    """The machine's packages are at other versions, and its frameworks must not be given ours."""
    version = "{}.{}".format(*sys.version_info)
    packages = packages_file(version, platform.machine())
    if not packages.exists():
        sys.exit(f"no {packages}; run `{PACK} --python {version}` where there is a network")
    if not list(ROOT.glob("src/gpuallot/limiter/native/*")):
        sys.exit(f"the built limiter is missing; carry all that `{PACK}` lists")
    venv.create(folder, symlinks=True)
    site = folder / f"lib/python{version}/site-packages"
    with zipfile.ZipFile(packages) as archive:
        archive.extractall(site)
    (site / "gpuallot.pth").write_text(f"{ROOT / 'src'}\n")
    # Some ways of copying drop this bit.
    for file in ROOT.glob("src/**/native/*"):
        if not os.access(file, os.X_OK):
            file.chmod(0o755)
    return folder / "bin/python"


def main():
    files = dict.fromkeys([*(HERE / name for name in FIRST), *sorted(HERE.glob("test_*.py"))])
    env = {"GPUALLOT_TEST_PYTHON": sys.executable, **os.environ}
    is_installed = all(map(importlib.util.find_spec, ("gpuallot", "pytest", "hypothesis")))
    with tempfile.TemporaryDirectory(prefix="gpuallot-") as name:
        python = sys.executable if is_installed else own_python(Path(name, "venv"))
        if sys.argv[1:2] == ["--"]:
            sys.exit(subprocess.call([python, "-Eu", *sys.argv[2:]], env=env))
        report = Path(name, "report.xml")
        # Each check's figures are shown as it ends, in case the run is cut short.
        flags = ["--verbose", "--capture=no", "--tb=short", f"--junit-xml={report}"]
        command = [python, "-Eu", "-m", "pytest", "-p", "no:cacheprovider", *flags, *files]
        if status := subprocess.call([*command, *sys.argv[1:]], cwd=ROOT, env=env):
            sys.exit(status)
        cases = list(ElementTree.parse(report).iter("testcase"))
    if all(case.find("skipped") is not None for case in cases):
        sys.exit("every test was skipped, so nothing was tried on a GPU")


if __name__ == "__main__":
    main()
