"""Removal of the temporary files that killed writers leave."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import workbench as wb
from workbench.support import cache, files

WRITER_SCRIPT = """
import sys
from workbench.support.files import write_atomically
with write_atomically(sys.argv[1]) as file:
    file.write(b"from the child")
    print(flush=True)
    sys.stdin.read()
"""


@contextmanager
def start_writer(path):
    """Yield a process that stays in the middle of writing `path` until its stdin is closed."""
    command = [sys.executable, "-c", WRITER_SCRIPT, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process


def kill_writer(path):
    """Return the temporary file that a killed writer of `path` leaves."""
    with start_writer(path) as process:
        process.kill()
    (temporary_path,) = path.parent.glob(".*")
    if sys.platform == "win32":
        os.utime(temporary_path, (time.time() - 60,) * 2)
    return temporary_path


def write_file(path, data=b"data"):
    with files.write_atomically(path) as file:
        file.write(data)


def test_save_removes_the_file_of_a_killed_writer(tmp_path):
    (tmp_path / "old.onnx").write_bytes(b"original")
    kill_writer(tmp_path / "old.onnx")
    wb.save(wb.examples.residual_block(4, 6), tmp_path / "new.onnx")
    assert sorted(os.listdir(tmp_path)) == ["new.onnx", "old.onnx"]
    assert (tmp_path / "old.onnx").read_bytes() == b"original"


def test_cache_removes_the_file_of_a_killed_writer(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    (tmp_path / "kind").mkdir()
    temporary_path = kill_writer(tmp_path / "kind" / "entry")
    cache.store_entry("kind", "key", b"data")
    assert not temporary_path.exists()


def test_file_of_a_live_writer_is_kept_regardless_of_age(tmp_path):
    with start_writer(tmp_path / "target") as process:
        os.utime(next(tmp_path.iterdir()), (0, 0))
        write_file(tmp_path / "target")
    assert process.returncode == 0
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"target": b"from the child"}


def test_file_of_another_host_is_removed_only_when_old(tmp_path, monkeypatch):
    temporary_path = kill_writer(tmp_path / "target")
    monkeypatch.setattr("platform.node", lambda: "another host")
    write_file(tmp_path / "target")
    assert temporary_path.exists()
    os.utime(temporary_path, (0, 0))
    write_file(tmp_path / "target")
    assert not temporary_path.exists()


def test_files_of_other_programs_are_kept(tmp_path):
    names = {f".{'0' * 32}.tmp", ".workbench-notes.tmp", f".workbench-{'0' * 8}-{'0' * 32}.tmp.bak"}
    for name in names:
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, 0))
    write_file(tmp_path / "target")
    assert set(os.listdir(tmp_path)) == {*names, "target"}


@pytest.mark.skipif(sys.platform == "win32", reason="Windows needs no lock")
def test_writer_retries_if_its_file_is_removed_before_it_is_locked(tmp_path, monkeypatch):
    flock, listings = files.fcntl.flock, []

    def remove_then_lock(file, operation):
        monkeypatch.setattr(files.fcntl, "flock", flock)
        files.remove_abandoned_files(tmp_path)
        listings.append(os.listdir(tmp_path))
        flock(file, operation)

    monkeypatch.setattr(files.fcntl, "flock", remove_then_lock)
    write_file(tmp_path / "target")
    assert listings == [[]] and (tmp_path / "target").read_bytes() == b"data"


def test_concurrent_writers_do_not_remove_each_others_files(tmp_path):
    paths = [tmp_path / str(index) for index in range(60)]
    with ThreadPoolExecutor(6) as executor:
        list(executor.map(write_file, paths))
    assert set(tmp_path.iterdir()) == set(paths)
