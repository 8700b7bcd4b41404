"""Check that an allocation fits in memory before it is attempted.

Linux and macOS overcommit memory and kill the process later, so they raise no MemoryError."""

import math
import mmap
import os
import sys
from contextlib import suppress
from pathlib import Path

from workbench.support.errors import WorkbenchError

_MAX_UNCHECKED_BYTES = 64 << 20  # an allocation up to this size is not worth the system calls


def _read_memory_limits() -> list[int]:
    """Return the physical memory size and the limits of this process's cgroups and their ancestors, in bytes."""
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            file_name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller)
            for directory in (Path(group), *Path(group).parents) if file_name else ():
                with suppress(OSError, ValueError):  # absent, or "max"
                    limits.append(
                        int(Path(f"/sys/fs/cgroup/{controller}{directory}/{file_name}").read_text())
                    )
    return limits


def get_available_bytes() -> float:
    """Return an upper bound on the bytes that this process can still allocate."""
    if sys.platform == "win32":  # Windows does not overcommit
        return math.inf
    import resource

    mapped = resident = 0
    with suppress(OSError):
        pages = Path("/proc/self/statm").read_text().split()
        mapped, resident = int(pages[0]) * mmap.PAGESIZE, int(pages[1]) * mmap.PAGESIZE
    address_limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    unmapped = math.inf if address_limit == resource.RLIM_INFINITY else address_limit - mapped
    return max(min(min(_read_memory_limits()) - resident, unmapped), 0)


def fits_in_memory(byte_count: int) -> bool:
    return byte_count <= _MAX_UNCHECKED_BYTES or byte_count <= get_available_bytes()


def require_memory(
    byte_count: int, subject: str, hint: str = "Use smaller shapes, or a larger machine."
) -> None:
    """Raise unless `byte_count` more bytes can be allocated. The message starts with `subject` and ends with `hint`."""
    if not fits_in_memory(byte_count):
        raise WorkbenchError(
            f"{subject} needs {byte_count / 2**30:,.1f} GiB of memory, "
            f"and at most {get_available_bytes() / 2**30:,.1f} is free. {hint}"
        )
