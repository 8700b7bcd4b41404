"""Atomic file writes, and detection of file formats that are commonly mistaken for ONNX models."""

import os
import platform
import re
import shutil
import stat
import sys
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from workbench.support.errors import WorkbenchError

if sys.platform != "win32":
    import fcntl

_TEMPORARY_NAME = re.compile(r"\.workbench-(?P<host>[0-9a-f]{8})-[0-9a-f]{32}\.tmp")
# Seconds since a temporary file's last modification, below which it is not removed.
_MIN_REMOTE_AGE = 24 * 3600  # created by another host, whose locks a network file system may not share
_MIN_WINDOWS_AGE = 10

# A regular expression for each format's first bytes, and its description with a hint.
_FOREIGN_FORMATS = {
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
    rb"PK\x03\x04": "a zip archive, such as a native PyTorch or Keras file. Unpack it, or export the model to ONNX",
    rb"\x1f\x8b": "a gzip archive. Unpack it",
    rb"\x80[\x02-\x05]": "a Python pickle. Export the model to ONNX",
    rb"\x89HDF": "an HDF5 file. Export the model to ONNX",
    rb"GGUF": "a GGUF file. Export the model to ONNX",
    rb"....TFL3": "a TensorFlow Lite model. Convert it to ONNX",
    rb"....ORTM": "in onnxruntime's ORT format. Use the ONNX file that it was converted from",
    rb'....\0\0\0\0\{"': "a safetensors file, which contains only weights. Export the model to ONNX",
    rb"(?i)\s*<(!doctype|html)": "a web page. Download the file itself, not the page about it",
}


def describe_foreign_format(path: Path) -> str | None:
    """Return a description and a hint if the file at `path` has a recognized non-ONNX format, or else None."""
    with path.open("rb") as file:
        header = file.read(64)
    return next(
        (text for pattern, text in _FOREIGN_FORMATS.items() if re.match(pattern, header, re.DOTALL)), None
    )


def resolve_output_path(path: str | os.PathLike[str]) -> Path:
    """Return the absolute path of the file that writing to `path` replaces. Raise if it is not a regular file."""
    if not isinstance(path, str | os.PathLike):
        raise WorkbenchError(f"path must be a string or an os.PathLike, got {path!r}.")
    try:
        target = Path(path).expanduser().resolve()
        if target.exists() and not target.is_file():
            raise WorkbenchError(
                f"Cannot write {os.fspath(path)!r}: it is a directory or a device. Name a file."
            )
    except (OSError, ValueError, RuntimeError) as error:
        raise WorkbenchError(f"Cannot write {os.fspath(path)!r}: {error}.") from error
    return target


@contextmanager
def write_atomically(path: str | os.PathLike[str], durable: bool = True) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` once it is complete.

    If `durable`, the file is synced to disk first, and the temporary files of killed writers are removed from its
    directory. A caller that writes many files can pass False and call `remove_abandoned_files` once."""
    target = resolve_output_path(path)
    if durable:
        remove_abandoned_files(target.parent)
    try:
        with _create_temporary_file(target.parent) as (temporary_path, file):
            with file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
                if sys.platform == "win32":  # from `close` to `replace`, only its age protects the file
                    os.utime(temporary_path)
            if target.exists():
                shutil.copymode(target, temporary_path)
            temporary_path.replace(target)
    except OSError as error:
        raise WorkbenchError(f"Cannot write {os.fspath(path)!r}: {error.strerror or error}.") from error


def _get_host_id() -> str:
    return f"{zlib.crc32(os.fsencode(platform.node())):08x}"


@contextmanager
def _create_temporary_file(directory: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """Create a file that `remove_abandoned_files` skips until the context exits or the process dies."""
    while True:
        path = directory / f".workbench-{_get_host_id()}-{uuid.uuid4().hex}.tmp"
        with ExitStack() as cleanup:
            cleanup.callback(path.unlink, missing_ok=True)
            file = cleanup.enter_context(path.open("xb"))
            if sys.platform != "win32":  # Windows does not delete an open file, so it needs no lock
                cleanup.callback(os.close, os.dup(file.fileno()))  # holds the lock after `file` is closed
                with suppress(OSError):  # on a file system without locks, the remover's lock fails too
                    fcntl.flock(file, fcntl.LOCK_EX)
            if path.exists():  # otherwise another process removed it before it was locked
                yield path, file
                return


def remove_abandoned_files(directory: Path) -> None:
    """Delete the temporary files that this user's killed writers left in `directory`. Errors are ignored."""
    with suppress(OSError):
        for match in filter(None, map(_TEMPORARY_NAME.fullmatch, os.listdir(directory))):
            with suppress(OSError):  # the file is in use, or is already removed
                _remove_if_abandoned(directory / match[0], match["host"] == _get_host_id())


def _remove_if_abandoned(path: Path, is_local: bool) -> None:
    status = path.lstat()
    age = time.time() - status.st_mtime
    if not stat.S_ISREG(status.st_mode) or (not is_local and age < _MIN_REMOTE_AGE):
        return
    if sys.platform == "win32":
        if age >= _MIN_WINDOWS_AGE:
            path.unlink()
    elif status.st_uid == os.geteuid():
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            path.unlink()
