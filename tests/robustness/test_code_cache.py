"""Trouble with the cache of machine code costs time, and nothing else."""

import errno
import os
import stat
import subprocess
import sys
from dataclasses import replace

import pytest

from sardonyx.backends.cpu.runtime import cache, jit
from sardonyx.backends.cpu.target import host_target

SCRIPT = """
import numpy as np, onnx, sardonyx as sx
print(*sx.Evaluator(onnx.helper.make_node("Neg", ["x"], ["y"])).run(None, {"x": np.float32([1, 2])}))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SARDONYX_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels"


def run_processes(count):
    children = [subprocess.Popen([sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE) for _ in range(count)]
    assert [child.communicate()[0].strip() for child in children] == [b"[-1. -2.]"] * count


def test_processes_share_it_and_rebuild_what_is_corrupt(folder):
    run_processes(2)
    entries = {path: path.read_bytes() for path in folder.iterdir()}
    assert len(entries) > 1
    for index, (path, entry) in enumerate(entries.items()):
        path.write_bytes(entry[:-9] if index % 2 else entry[:99] + bytes(len(entry) - 99))
    run_processes(1)
    assert {path: path.read_bytes() for path in folder.iterdir()} == entries


def test_an_entry_serves_only_its_own_key(folder):
    cache.write("a", b"code")
    (folder / "b.kernel").write_bytes((folder / "a.kernel").read_bytes())
    assert (cache.read("a"), cache.read("b")) == (b"code", None)


def test_the_key_depends_on_the_processor():
    assert jit._identity(host_target()) != jit._identity(replace(host_target(), features="+other"))


@pytest.mark.skipif(os.name != "posix", reason="it relies on permission bits")
def test_it_is_private(folder):
    cache.write("a", b"code")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    folder.chmod(0o777)
    assert cache.read("a") is None


def test_it_drops_what_was_unused_the_longest(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 2500)
    for age, key in enumerate("abc"):
        cache.write(key, bytes(1000))
        os.utime(folder / f"{key}.kernel", (age, age))
    cache.read("a")
    cache.write("d00", bytes(1000))
    assert {path.stem for path in folder.iterdir()} == {"a", "d00"}


@pytest.mark.parametrize(("call", "code"), [("mkdir", errno.EROFS), ("open", errno.EROFS), ("replace", errno.ENOSPC)])
def test_a_disk_that_takes_nothing(call, code, folder, monkeypatch):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(os, call, refuse)
        cache.write("a", b"code")
        assert cache.read("a") is None
    assert not list(folder.glob("*"))
