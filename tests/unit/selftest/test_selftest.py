"""`gpuallot selftest` on simulated cards, with the limiter as built and as broken on purpose."""

import json
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import files
from pathlib import Path

import psutil
import pytest

import gpuallot
from builders import typed_node, uuid
from gpuallot.cdi.driver import Driver
from gpuallot.cdi.host import Host
from gpuallot.limiter.folders import LIBRARY
from gpuallot.model.grant import GrantedCard
from gpuallot.sandbox.bare import CUDA_TRY, simulated_driver, start_try, with_share
from gpuallot.sandbox.driver import STANDARD_LAYOUT, install_driver
from gpuallot.selftest.checks import CHECKS
from gpuallot.selftest.driver import driver_environment
from gpuallot.selftest.frameworks import FRAMEWORKS
from gpuallot.selftest.memory import ROUTES
from harness import GPUALLOT, eventually
from machines import a100, instance, mig_uuid
from nvidia_files import DRIVERS, driver_folder

TWO_CARDS = typed_node({"memoryMiB": 11019, "reservedMiB": 245}, 6000)
PARTITIONED = typed_node(instance(0, 0), instance(0, 1), migStrategy="mixed", partitioned=[a100(0)])
DRIVER_API = "cuda-python, driver API"
OF_THE_DRIVER = set(CHECKS) - set(FRAMEWORKS)
# It shows the share's size to a program that is linked to the driver, and refuses nothing.
ONLY_REPORTS = """
#include <stddef.h>
int cuMemGetInfo_v2(size_t *free_bytes, size_t *total) {
    *free_bytes = 3794UL << 20, *total = 4096UL << 20;
    return 0;
}
int nvmlDeviceGetMemoryInfo(void *card, size_t *sizes) { return cuMemGetInfo_v2(sizes + 1, sizes); }
"""


@contextmanager
def machine(folder, node=TWO_CARDS):
    """An environment whose temporary files go to a folder of their own."""
    (folder / "tmp").mkdir(parents=True)
    with simulated_driver(node.spec, folder / "driver") as env:
        env.pop("CUDA_VISIBLE_DEVICES", None)
        yield env | {"TMPDIR": str(folder / "tmp")}


@pytest.fixture
def env(tmp_path):
    with machine(tmp_path) as made:
        yield made


def start(env, *words):
    pipe = subprocess.PIPE
    # A shell's background job inherits an ignored SIGINT.
    command = [shutil.which("env"), "--default-signal=INT", *GPUALLOT, "selftest", *words]
    return subprocess.Popen(command, env=env, stdout=pipe, stderr=pipe, text=True)


def leftovers(env):
    found = list(Path(env["TMPDIR"]).iterdir())
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get("TMPDIR", "").startswith(f"{env['TMPDIR']}/"):
                found.append(process.cmdline())
    return found


def package_with_limiter(source, folder):
    copy = folder / "package/gpuallot"
    shutil.copytree(Path(gpuallot.__file__).parent, copy)
    command = ["gcc", "-x", "c", "-", "-shared", "-fPIC", "-o", copy / "limiter/native" / LIBRARY]
    subprocess.run(command, input=source.encode(), check=True)
    return {"PYTHONPATH": str(copy.parent)}


def broken_bindings(folder):
    (folder / "python/cuda").mkdir(parents=True)
    (folder / "python/cuda/__init__.py").touch()
    (folder / "python/cuda/bindings.py").write_text("raise ImportError('built for\\nanother CUDA')")
    return {"PYTHONPATH": str(folder / "python")}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, unavailable):
    """Whole runs mostly wait, so they go at once. Each gives its status, and its report."""
    if not shutil.which("gcc"):
        unavailable("the broken limiters need gcc")
    folder = tmp_path_factory.mktemp("selftest")
    spark = typed_node({"memoryMiB": 16384, "model": "NVIDIA GB10"})
    cases = {
        "usual": (TWO_CARDS, {}, "--card=1"),
        "GB10": (spark, broken_bindings(folder)),
        "MIG": (PARTITIONED, {}, f"--card={mig_uuid(0, 1)}"),
        "does nothing": (TWO_CARDS, package_with_limiter("int nothing;", folder / "a")),
        "only reports": (TWO_CARDS, package_with_limiter(ONLY_REPORTS, folder / "b")),
    }
    with ExitStack() as stack:
        running = {}
        for number, (name, (node, settings, *words)) in enumerate(cases.items()):
            env = stack.enter_context(machine(folder / str(number), node)) | settings
            process = stack.enter_context(
                start(env, "-o", "json", f"--python={sys.executable}", *words)
            )
            stack.callback(process.terminate)
            running[name] = env, process
        results = {}
        for name, (env, process) in running.items():
            output, errors = process.communicate(timeout=300)
            assert (errors, leftovers(env)) == ("", []), name
            results[name] = process.returncode, json.loads(output)
    return results


def named(report, outcome):
    return {each["name"]: each["detail"] for each in report["checks"] if each["outcome"] == outcome}


def test_it_passes_and_says_that_the_cards_are_simulated(runs):
    status, report = runs["usual"]
    assert (status, report["passed"], named(report, "failed")) == (0, True, {})
    assert named(report, "passed").keys() == OF_THE_DRIVER | {DRIVER_API}
    wanted = {"simulated": True, "card": 1, "uuid": uuid(1), "memoryMiB": 6000, "shareMiB": 2816}
    assert wanted.items() <= report["machine"].items()
    reasons = set(named(report, "skipped").values())
    assert reasons == {"not installed", "NVIDIA's runtime can't work on simulated cards"}


@pytest.mark.parametrize(
    ("case", "skipped"),
    [("GB10", {"a share in nvidia-smi"}), ("MIG", {"a share in nvidia-smi", "compute by process"})],
)
def test_what_a_card_lacks_is_skipped(runs, case, skipped):
    status, report = runs[case]
    assert (status, named(report, "failed")) == (0, {})
    assert named(report, "skipped").keys() & OF_THE_DRIVER == skipped


def test_a_framework_that_is_broken_anyway_is_not_held_against_the_limiter(runs):
    assert named(runs["GB10"][1], "skipped")[DRIVER_API] == (
        "it fails with no limiter too: ImportError: built for another CUDA"
    )


@pytest.mark.parametrize("case", ["does nothing", "only reports"])
def test_it_fails_with_a_broken_limiter(runs, case):
    status, report = runs[case]
    failed = named(report, "failed")
    assert (status, report["passed"]) == (1, False)
    assert {failed[call] for call in ROUTES.values()} == {"256 MiB more were given, past the share"}
    assert failed.keys() >= {"two processes in a share", DRIVER_API}
    assert failed.keys() >= {"a cap of 30", "a 30:70 split", "80 beside two uncapped"}
    assert "no more than one kernel" in failed["a background share"]
    assert ("a share's size" in failed) == (case == "does nothing")
    assert "cards against nvidia-smi" in named(report, "passed")


def refusal(env, *words):
    with start(env, "-o", "json", *words) as process:
        output, errors = process.communicate()
    assert (process.returncode, output, leftovers(env)) == (2, "", [])
    return errors


def chosen_card(env):
    with start(env) as process:
        heading = [process.stdout.readline() for _ in range(4)]
        process.terminate()
    assert heading[3].startswith("The cards are simulated")
    return int(re.match(r"Card (\d)", heading[2])[1])


def test_a_busy_card_is_refused_with_the_cause_or_passed_over(env):
    with start_try(env, "take plain 1000 wait") as other:
        assert other.stdout.readline()
        assert f"card 0 is busy: process {other.pid} holds 1302 MiB" in refusal(env, "--card=0")
        assert chosen_card(env) == 1


def test_it_keeps_to_the_cards_that_cuda_is_given(env):
    assert chosen_card(env | {"CUDA_VISIBLE_DEVICES": "1"}) == 1
    assert "CUDA_VISIBLE_DEVICES" in refusal(env | {"CUDA_VISIBLE_DEVICES": ""})


def test_what_it_cant_begin_with_is_named(env, tmp_path):
    assert '"2" is no card\'s number or UUID; this machine has 2 cards' in refusal(env, "--card=2")
    assert '--python: "absent"' in refusal(env, "--python=absent")
    share = with_share(env, tmp_path / "state", [GrantedCard(uuid(0), 4096, 0)])
    assert "needs a whole card" in refusal(share)
    install_driver(typed_node(2000).spec, tmp_path / "driver")
    assert "card 0 has 1698 MiB free, and the self-test needs 2048" in refusal(env)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM], ids=lambda each: each.name)
def test_a_signal_leaves_nothing_behind(env, ending):
    with start(env) as process:
        eventually(lambda: any("wait" in each for each in leftovers(env) if isinstance(each, list)))
        process.send_signal(ending)
        errors = process.communicate()[1]
    assert (process.returncode, errors, leftovers(env)) == (128 + ending, "", [])


def test_a_driver_containers_c_library_stays_off_the_path(tmp_path):
    install_driver(TWO_CARDS.spec, root := tmp_path / "root")
    (root / STANDARD_LAYOUT[0] / "libc.so.6").touch()
    env = driver_environment(Driver(Host(Path("/")), [str(root)]), tmp_path)
    folder = Path(env["LD_LIBRARY_PATH"].split(":")[-1])
    assert (folder / "libcuda.so.1").samefile(root / STANDARD_LAYOUT[0] / "libcuda.so.1")
    assert not (folder / "libc.so.6").exists()


@pytest.mark.parametrize("cuda", DRIVERS)
def test_nvidias_driver_has_every_call_of_cuda_try(cuda):
    def symbols(file, kind):
        listing = subprocess.check_output(["nm", "-D", kind, file], text=True)
        return set(re.findall(r" (cu\w+)$", listing, re.MULTILINE))

    needed = symbols(CUDA_TRY, "--undefined-only")
    assert "cuMemAlloc_v2" in needed
    assert needed <= symbols(driver_folder(cuda) / "libcuda.so.1", "--defined-only")


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120"])
def test_nvidias_compiler_keeps_each_test_kernels_work(target, tmp_path):
    ptxas = next(file for file in files("nvidia-cuda-nvcc") if file.name == "ptxas").locate()

    def machine_code(text, name):
        (source := tmp_path / "kernel.ptx").write_text(text)
        subprocess.run([ptxas, f"-arch={target}", source, "-o", tmp_path / "cubin"], check=True)
        dump = ["readelf", f"--hex-dump=.text.{name}", tmp_path / "cubin"]
        return subprocess.run(dump, capture_output=True, text=True, check=True).stdout

    kernels = [each.decode() for each in re.findall(rb"\.version \d[^\0]*", CUDA_TRY.read_bytes())]
    assert kernels
    for kernel in kernels:
        name = re.search(r"\.entry (\w+)", kernel)[1]
        head = kernel.partition("{")[0]
        # With no loop, and with a loop whose result is dropped.
        once = re.sub(r"@\w+ bra \w+;", "", kernel)
        unstored = re.sub(r"st\.global[^;]*;", "", kernel)
        code, *others = (
            machine_code(each, name) for each in (kernel, head + "{ret;}", once, unstored)
        )
        assert "0x00000000" in code
        assert code not in others


def run_gpu_tests(env, *flags):
    command = [sys.executable, Path(__file__).parents[2] / "gpu/run.py", *flags]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


def test_the_tests_for_a_gpu_run_on_simulated_cards_with_the_limiters_first(env):
    # The self-test's other checks have run above, and the last test needs device nodes.
    result = run_gpu_tests(env, "-k", "(cuMemCreate or not test_a_check) and not a_spec_holds")
    assert result.returncode == 0, result.stdout
    assert re.search(r"tests/gpu/(\w+)", result.stdout)[1] == "test_limiter"
    assert "The cards are simulated" in result.stdout


def test_the_tests_for_a_gpu_fail_if_they_only_skip(env):
    result = run_gpu_tests(env, "-k", "test_instances_agree")
    assert (result.returncode, "1 skipped" in result.stdout) == (1, True)
    assert "every test was skipped" in result.stderr
