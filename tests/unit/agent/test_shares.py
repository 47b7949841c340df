"""The agent's side of enforcement: the limiter's folders, cgroups, and what counts as overuse."""

import os
import struct

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from builders import grant_text, uuid
from gpuallot.cdi.store import Record
from gpuallot.limiter.folders import LIBRARY, Counts, ShareFolders
from gpuallot.model.grant import GrantedCard
from gpuallot.model.use import Use, UseReading, latest, overuse
from gpuallot.sysfs.cgroups import cgroup_folder, container_ids

PART = GrantedCard(uuid(0), 4000, 30)
ID, OTHER = "a1" * 32, "b2" * 32


@pytest.fixture
def folders(tmp_path):
    (tmp_path / "built").write_bytes(b"one")
    return ShareFolders(tmp_path / "state", tmp_path / "built")


def test_a_folder_is_never_rewritten_and_a_new_limiter_gets_a_new_one(folders, tmp_path):
    first = folders.provide("pod", "main", [PART])
    with (first / "usage").open("r+b") as usage:
        usage.seek(5000)
        usage.write(b"in use")
    before = {file.name: (file.stat().st_ino, file.read_bytes()) for file in first.iterdir()}
    assert folders.provide("pod", "main", [PART]) == first
    (tmp_path / "built").write_bytes(b"two")
    assert (folders.provide("pod", "main", [PART]) / LIBRARY).read_bytes() == b"two"
    assert {f.name: (f.stat().st_ino, f.read_bytes()) for f in first.iterdir()} == before
    folders.release("pod")
    assert (folders.pod_uids(), first.exists()) == (set(), False)


@pytest.mark.parametrize("name", [LIBRARY, "limits", "usage", "preload"])
def test_a_damaged_folder_is_made_again_before_a_container_starts(folders, name):
    file = folders.provide("pod", "main", [PART]) / name
    whole = file.read_bytes()
    for damage in (lambda: file.write_bytes(whole[:2]), lambda: None):
        file.unlink()
        damage()
        folders.provide("pod", "main", [PART])
        assert file.read_bytes() == whole


def test_the_counters_of_a_container_that_has_the_first_layout_are_still_read(folders):
    granted = [PART, GrantedCard(uuid(1), 4000, 30)]
    folder = folders.provide("pod", "main", granted)
    tenant = (folder / "limits").read_bytes()[16:20]
    limits = b"GPUALLOT" + struct.pack("=2I", 1, 2) + tenant + bytes(4 + 10 * 8 + 2 * 128)
    cards = (struct.pack("=5Q8192x", 0, 0, 0, refusals, 3 * 10**9) for refusals in (5, 7))
    usage = b"GPUUSAGE" + struct.pack("=2I4096x", 1, 0) + b"".join(cards)
    for name, content in (("limits", limits), ("usage", usage)):
        (folder / name).unlink()
        (folder / name).write_bytes(content)
    assert folders.counters("pod", {"main": granted}) == {
        ("main", uuid(0)): Counts(5, 3),
        ("main", uuid(1)): Counts(7, 3),
    }


def test_tenants_share_only_their_cards_file_whatever_the_umask(folders):
    old = os.umask(0o077)
    try:
        one = folders.provide("pod", "main", [GrantedCard(uuid(1), 1, 0), PART])
        two = folders.provide("pod", "../../side", [PART])
    finally:
        os.umask(old)
    assert (one.parent, (one / "card1").samefile(two / "card0")) == (two.parent, True)
    assert not (one / "card0").samefile(two / "card0")
    modes = {file.name: file.stat().st_mode & 0o777 for file in two.iterdir()}
    assert modes == dict.fromkeys((LIBRARY, "limits", "preload", "card0"), 0o444) | {"usage": 0o666}
    assert (two.stat().st_mode & 0o777, two.parents[1].stat().st_mode & 0o777) == (0o755, 0o700)


def test_a_record_from_before_limits_were_enforced_is_a_hard_cap():
    grant = grant_text(main=[(0, 4000, 30)])
    text = f'{{"version":1,"pod":"a/b","container":"main","grant":{grant},"stages":[["main"]]}}'
    record = msgspec.json.decode(text, type=Record)
    assert (record.shares, record.bursts) == ((PART,), {})


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        (
            f"5:memory:/kubepods/besteffort/pod1-2/{ID}\n4:cpu:/kubepods/besteffort/pod1-2/{ID}",
            [ID],
        ),
        (f"0::/../../kubepods.slice/kubepods-pod1_2.slice/cri-containerd-{ID}.scope", [ID]),
        (f"0::/kubepods.slice/crio-{ID}.scope/container/docker/{OTHER}", [ID, OTHER]),
        (f"0::/system.slice/{ID}0.service", []),
    ],
)
def test_a_process_is_traced_to_its_container(tmp_path, text, ids):
    (tmp_path / "7").mkdir()
    (tmp_path / "7/cgroup").write_text(text)
    assert (container_ids(7, tmp_path), container_ids(8, tmp_path)) == (ids, [])


def test_a_containers_cgroup_under_either_driver_and_version(tmp_path):
    assert cgroup_folder(tmp_path, f"kubepods-burstable-pod1_2.slice:cri-containerd:{ID}") == (
        tmp_path
        / "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1_2.slice"
        / f"cri-containerd-{ID}.scope"
    )
    assert cgroup_folder(tmp_path, f"/kubepods/{ID}") == tmp_path / "kubepods" / ID
    (version_1 := tmp_path / "memory/kubepods" / ID).mkdir(parents=True)
    assert cgroup_folder(tmp_path, f"/kubepods/{ID}") == version_1


def readings(*uses):
    return tuple(UseReading(Use(*use), 10) for use in uses)


@pytest.mark.parametrize(
    ("seen", "burst", "finding"),
    [
        (readings((5000, 0), (5000, 0)), 0, None),
        (readings((5000, 0), (4000, 0), (5000, 0)), 0, None),
        (readings((4080, 0), (4080, 0), (4080, 0)), 0, None),
        (readings((0, 0), (5000, 0), (5000, 0), (4081, 0)), 0, "holds 4081 MiB"),
        (readings((0, 100), (0, 20), (0, 30)), 0, None),
        (readings((0, 60), (0, 50), (0, 70)), 0, "used 60% of card"),
        (readings((0, 100), (0, 100), (0, 100)), 100, None),
        (readings((0, 100), (0, 100), (0, 100)), 60, "its cap is 60%"),
    ],
)
def test_overuse_must_last_and_be_beyond_doubt(seen, burst, finding):
    found = overuse(seen, PART, burst, 30)
    assert finding in found if finding else found is None


@given(
    st.lists(st.tuples(st.integers(0, 4000), st.floats(0, 100), st.floats(0.1, 9))),
    st.integers(1, 60),
)
def test_a_container_within_its_share_is_never_accused(rows, seconds):
    seen = tuple(UseReading(Use(mib, percent), span) for mib, percent, span in rows)
    assert overuse(seen, GrantedCard(uuid(0), 4000, 0), 0, seconds) is None
    kept = latest(seen, seconds)
    assert kept == seen[len(seen) - len(kept) :]
    assert sum(reading.seconds for reading in kept[1:]) < seconds
