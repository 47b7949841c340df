"""The built limiter, preloaded into real processes on simulated cards."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from builders import typed_node, uuid
from gpuallot.model.grant import GrantedCard
from gpuallot.sandbox.bare import CUDA_TRY, simulated_driver, start_try, with_share
from limiter.real_driver import QUESTIONS

PER_THREAD = {"CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}
EMPTY = "CUDA: 3794 of 4096 MiB free; NVML: 3794 of 4096\n"


def output(env, steps):
    return start_try(env, steps).communicate("")[0]


def test_nvidias_bindings_run_on_the_simulated_driver(bare, play):
    assert not play(bare, "with_no_limiter").stderr


@pytest.mark.parametrize("streams", [{}, PER_THREAD], ids=["legacy", "per-thread"])
def test_one_limit_covers_every_route_and_says_so_once(container, play, streams):
    assert play(container() | streams, "every_route").stderr == (
        f"gpuallot: refused 5000 MiB more: this container holds 302 MiB of {uuid(0)}, "
        "and its share is 4096 MiB\n"
    )


@pytest.mark.parametrize(
    "scenario",
    [
        "all_that_is_free_can_be_had",
        "a_pool_that_keeps_memory",
        "a_free_that_nothing_has_waited_for",
        "a_graph_that_reuses_memory",
        "mappings_and_handles",
        "contexts",
        "green_contexts",
        "what_the_driver_takes_unasked",
        "beside_a_process_that_has_grown_unasked",
        "blocks_that_leave_a_part_of_each_page",
        "arrays_that_are_padded",
        "a_pool_that_grows_in_steps",
        "lookups",
        "fork_before_cuda",
    ],
)
def test_a_program_is_held_to_its_share(container, play, scenario):
    assert "not limited" not in play(container(), scenario).stderr


@pytest.mark.parametrize(
    ("mib", "nccl_mib", "total"),
    [(1024, 0, 722), (4096, 0, 4096), (4096, 40, 3794), (8192, 40, 8192), (8192, 400, 7890)],
)
def test_vllms_default_part_of_the_total_is_free(container, play, mib, nccl_mib, total):
    assert play(container(mib), "as_vllm_sizes_itself", nccl_mib).stdout == f"{total} {mib}\n"


def test_vllm_starts_beside_the_context_of_its_own_server(container, play):
    env = container()
    with start_try(env, "info wait") as server:
        assert server.stdout.readline()
        assert play(env, "as_vllm_sizes_itself").stdout == "3492 4096\n"


def test_a_share_has_figures_on_a_card_that_has_none(tmp_path, play):
    node = typed_node({"memoryMiB": 16384, "model": "NVIDIA GB10"})
    with simulated_driver(node.spec, tmp_path / "driver") as bare:
        env = with_share(bare, tmp_path / "state", [GrantedCard(uuid(0), 4096, 0)])
        with start_try(env, "take plain 3000 take plain 3000 wait") as holder:
            assert holder.stdout.readline() == "3000 MiB: allocated\n"
            assert holder.stdout.readline() == "3000 MiB: out of memory\n"
            assert play(env, "nvml_alone").stdout == "4096 3302 794\n" * 2


@pytest.mark.parametrize("question", QUESTIONS)
def test_a_question_that_the_driver_refuses_is_not_the_programs_error(container, play, question):
    """The limiter finds calls by their symbols, and the bindings by cuGetProcAddress."""
    env = container(compute=90)
    name = "libcuda.so.1" if question.startswith("cu") else "libnvidia-ml.so.1"
    library = Path(env["LD_LIBRARY_PATH"], name).resolve()
    whole, symbol = library.read_bytes(), f"\0{question}\0".encode()
    library.unlink()
    library.write_bytes(whole.replace(symbol, symbol.upper(), 1))
    play(env, "a_little_of_everything")


def test_cards_are_known_by_uuid_and_not_by_number(container, play):
    env = container(cards=(0, 1)) | {"CUDA_VISIBLE_DEVICES": "1,0"}
    assert uuid(1) in play(env, "two_cards_in_reverse").stderr


def test_a_card_outside_the_grant_is_refused(container, capfd):
    assert output(container() | {"CUDA_VISIBLE_DEVICES": "1"}, "info") == ""
    assert "device 0, which is not in this container's grant" in capfd.readouterr().err


def test_processes_share_one_limit_and_a_killed_one_leaks_nothing(container, play):
    env, neighbour = container(), container(8192)
    with start_try(env, "take plain 3000 wait") as first:
        assert first.stdout.readline() == "3000 MiB: allocated\n"
        assert output(env, "take plain 500 take plain 400") == (
            "500 MiB: out of memory\n400 MiB: allocated\n"
        )
        assert output(neighbour, "take plain 7000") == "7000 MiB: allocated\n"
        assert play(env, "nvml_alone").stdout == "4096 3302 794\n" * 2
        first.kill()
    assert output(env, "info") == EMPTY


@pytest.mark.parametrize("route", ["ordered", "pool"])
def test_what_a_pool_gives_up_is_there_for_the_next_process_at_once(container, route):
    env = container()
    with start_try(env, f"churn {route} 3000 1 wait") as first:
        assert first.stdout.readline()
        assert output(env, "take plain 3000") == "3000 MiB: allocated\n"


def test_a_forked_child_keeps_nothing_of_its_parents(container, play):
    env = container()
    child = int(play(env, "fork_and_linger").stdout)
    try:
        assert output(env, "info") == EMPTY
    finally:
        os.kill(child, signal.SIGKILL)


def test_exec_leaks_nothing(container, play):
    assert play(container(), "then_exec", CUDA_TRY, "info").stdout == EMPTY


def test_a_context_is_measured_right_while_a_neighbour_allocates(container):
    with start_try(container(), "info time-pairs plain 1000000000 0") as busy:
        with start_try(container(), "info churn plain 8 1000000000") as alike:
            assert busy.stdout.readline() == alike.stdout.readline() == EMPTY
            seen = [output(container(), "info") for _ in range(5)]
            alike.kill()
        busy.kill()
    assert seen == [EMPTY] * 5


def test_of_processes_that_start_together_those_that_fit_succeed(container):
    env = container(1000)
    processes = [start_try(env, "info wait") for _ in range(8)]
    started = [bool(process.stdout.readline()) for process in processes]
    for process in processes:
        process.communicate("")
    assert sum(started) == 1000 // 302


def test_a_share_too_small_for_a_context_says_so(container, capfd):
    assert output(container(256), "info") == ""
    errors = capfd.readouterr().err
    assert "refused a context: with it this container holds 302 MiB" in errors
    assert "CUDA error 2 " in errors


def test_with_no_nvml_a_context_is_charged_the_estimate(container):
    env = container()
    (only_cuda := Path(env["LD_LIBRARY_PATH"], "cuda")).mkdir()
    (only_cuda / "libcuda.so.1").symlink_to("../libcuda.so.1")
    code = (
        "import ctypes as c; d = c.CDLL('libcuda.so.1'); p, n = c.c_void_p(), c.c_size_t()\n"
        "d.cuInit(0); d.cuCtxCreate_v2(c.byref(p), 0, 0)\n"
        "d.cuMemGetInfo_v2(c.byref(n), c.byref(p)); print(n.value >> 20)"
    )
    env |= {"LD_LIBRARY_PATH": str(only_cuda)}
    assert subprocess.check_output([sys.executable, "-c", code], env=env) == b"3696\n"


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("limits", None, "No such file or directory"),
        ("limits", lambda data: b"", "it is cut short"),
        ("limits", lambda data: data[:-1], "it has the wrong size"),
        ("limits", lambda data: data[:8] + b"\1" + data[9:], "not in this limiter's format"),
        ("usage", None, "No such file or directory"),
        ("usage", lambda data: bytes(len(data)), "not in this limiter's format"),
    ],
)
def test_a_damaged_file_closes_cuda_and_nothing_else(container, capfd, name, damage, cause):
    env = container()
    file = Path(env["LD_PRELOAD"]).with_name(name)
    data = file.read_bytes()
    file.unlink()
    if damage:
        file.write_bytes(damage(data))
    assert subprocess.check_output(["echo", "fine"], env=env) == b"fine\n"
    assert capfd.readouterr().err == ""
    assert output(env, "take plain 1") == ""
    errors = capfd.readouterr().err
    assert "CUDA is closed to this process" in errors
    assert cause in errors
