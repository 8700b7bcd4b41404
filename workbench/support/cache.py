"""A disk cache of byte strings. An entry that is corrupt or missing is a cache miss.

Each entry is one file with a checksum, named by a digest of its key and written atomically. Nothing is unpickled."""

import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from workbench.support.errors import WorkbenchError
from workbench.support.files import remove_abandoned_files, write_atomically

_MAX_ENTRIES = 20_000  # per kind; above this, the older half is evicted


def get_cache_directory() -> Path:
    """Return the directory that WORKBENCH_CACHE names, or else the user's cache directory."""
    if override := os.environ.get("WORKBENCH_CACHE"):
        return Path(override).expanduser()
    from platformdirs import user_cache_path

    return user_cache_path("tensor-workbench", appauthor=False)


@cache
def compute_source_digest(*paths: str) -> str:
    """Hash the relative paths and contents of source files, since editing a clone does not change its version.

    Each of `paths` is a file or a directory, relative to the package. Directories are searched recursively.
    Raise FileNotFoundError if one contains no Python file, because its code would be missing from the key."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in paths:
        sources = [file for file in (package / path, *(package / path).rglob("*.py")) if file.is_file()]
        if not sources:
            raise FileNotFoundError(f"compute_source_digest: {path!r} matches no Python file in {package}.")
        for name in sorted(file.relative_to(package).as_posix() for file in sources):
            digest.update(f"{name}\0{(package / name).read_text('utf-8')}\0".encode())
    return digest.hexdigest()[:12]


def _get_entry_path(kind: str, key: str) -> Path:
    return get_cache_directory() / kind / hashlib.sha256(key.encode(errors="replace")).hexdigest()[:40]


def _compute_checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def load_entry(kind: str, key: str) -> bytes | None:
    """Return the data stored under `kind` and `key`, or None if the entry is missing or corrupt."""
    with suppress(OSError):
        contents = (path := _get_entry_path(kind, key)).read_bytes()
        if contents[:32] == _compute_checksum(path, contents[32:]):
            return contents[32:]
    return None


def store_entry(kind: str, key: str, data: bytes) -> None:
    """Store `data`. `key` must include everything that `data` depends on, including the host and the source code."""
    path = _get_entry_path(kind, key)
    with suppress(OSError, WorkbenchError):  # a full or read-only disk costs only time
        _prune_directory(path.parent)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with write_atomically(path, durable=False) as file:  # the checksum detects an unsynced write
            file.write(_compute_checksum(path, data) + data)


@cache
def _prune_directory(directory: Path) -> None:
    """Remove abandoned temporary files and evict old entries from `directory`, once per process."""
    remove_abandoned_files(directory)
    entries = list(directory.glob("?" * 40))
    if len(entries) > _MAX_ENTRIES:
        for entry in sorted(entries, key=lambda path: path.stat().st_mtime)[: len(entries) // 2]:
            entry.unlink(missing_ok=True)
