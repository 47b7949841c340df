"""Any damage to a watched folder trips the wire, and reading doesn't."""

import os
import shutil
import tempfile

import pytest

from gpuallot.files.tripwire import Tripwire


@pytest.mark.parametrize(
    "harm",
    [
        lambda file: os.truncate(file, 1),
        lambda file: file.write_text("other"),
        lambda file: file.chmod(0),
        lambda file: file.unlink(),
        lambda file: file.rename(file.parent.parent / "away"),
        lambda file: file.with_name("new").touch(),
        lambda file: shutil.rmtree(file.parent),
    ],
)
def test_damage_trips_it_until_it_is_armed_again(tmp_path, harm):
    wire, file = Tripwire(), tmp_path / "folder/file"
    for _ in range(2):
        shutil.rmtree(file.parent, ignore_errors=True)
        file.parent.mkdir()
        file.write_text("whole")
        wire.arm([file.parent])
        file.read_text()
        with tempfile.TemporaryFile(dir=file.parent) as probe:
            probe.write(b"as the agent tries its disk")
        assert not wire.tripped()
        harm(file)
        assert wire.tripped()
        assert wire.tripped()


def test_it_is_tripped_where_it_cannot_watch(tmp_path):
    wire = Tripwire()
    assert wire.tripped()
    wire.arm([tmp_path, tmp_path / "missing"])
    assert wire.tripped()
