"""Saves that are killed, that overlap, or that meet links."""

import os
import signal
import subprocess
import sys

import pytest

import sardonyx as sx
from sardonyx.formats.atomic import replacing, replacing_together, write_file
from tests.support.trainable import perceptron

KILLED_SAVE = """
import os, pathlib, signal, sys
from sardonyx.formats.atomic import replacing
with replacing(pathlib.Path(sys.argv[1])) as temporary:
    temporary.write_bytes(b"half")
    temporary.with_name(".tmp-of-a-library").write_bytes(b"half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("name", ["run", "another"])
def test_the_next_save_removes_what_a_killed_one_left(name, tmp_path):
    (path := tmp_path / "run").write_bytes(b"previous")
    (tmp_path / ".notes.partial").mkdir()
    assert subprocess.run([sys.executable, "-c", KILLED_SAVE, path], check=False).returncode == -signal.SIGKILL
    assert (path.read_bytes(), len(os.listdir(tmp_path))) == (b"previous", 3)
    write_file(tmp_path / name, b"new")
    assert set(os.listdir(tmp_path)) == {"run", name, ".notes.partial"}


def test_a_save_under_way_is_left_alone(tmp_path):
    with replacing(path := tmp_path / "run") as temporary:
        temporary.write_bytes(b"slow")
        write_file(path, b"quick")
    assert (os.listdir(tmp_path), path.read_bytes()) == (["run"], b"slow")


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_new_files_follow_the_umask(umask, mode, tmp_path):
    trainer = sx.Trainer(perceptron(), device="reference")
    usual = os.umask(umask)
    try:
        trainer.save_checkpoint(tmp_path / "run.safetensors")
        trainer.export(tmp_path / "model.onnx", external_data=True)
    finally:
        os.umask(usual)
    assert {each.stat().st_mode & 0o777 for each in tmp_path.iterdir()} == {mode}


def test_a_link_is_replaced_by_a_file_that_can_be_written(tmp_path):
    (blob := tmp_path / "blob").write_bytes(b"cached")
    blob.chmod(0o440)
    (link := tmp_path / "link").symlink_to(blob)
    write_file(link, b"new")
    assert (blob.read_bytes(), link.read_bytes(), link.lstat().st_mode & 0o777) == (b"cached", b"new", 0o640)


def test_files_are_replaced_together_or_not_at_all(tmp_path):
    (first := tmp_path / "a").write_bytes(b"previous")
    with pytest.raises(sx.Error, match="No such file"), replacing_together([first, tmp_path / "b"]) as (temporary, _):
        temporary.write_bytes(b"new")
    assert (os.listdir(tmp_path), first.read_bytes()) == (["a"], b"previous")


def test_the_longest_name(tmp_path):
    write_file(path := tmp_path / ("\N{GEM STONE}" * 63), b"new")
    assert list(tmp_path.iterdir()) == [path]
