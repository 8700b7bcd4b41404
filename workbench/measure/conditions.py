"""The conditions that must be equal for two timings to be comparable.

They are detected in the process that measures, which may run on a different machine from the caller."""

import hashlib
import os
import platform
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from workbench.schedule.gpu.target import GPU
from workbench.schedule.machine import host
from workbench.support.cache import compute_source_digest

# The sources that generate a kernel, and those that time it.
_SOURCES = (
    "expr",
    "graph/ops",
    "lowering",
    "loop_ir",
    "schedule",
    "backends/program.py",
    "measure/gemm_timing.py",
    "measure/timing.py",
)
_CPU_GENERATOR_SOURCES = (*_SOURCES, "backends/cpu")
_GPU_GENERATOR_SOURCES = (*_SOURCES, "backends/cuda")


class Conditions(NamedTuple):
    processor: str
    vector_unit: str
    threads: int
    generator: str
    right_operand: str

    def __str__(self) -> str:
        return f"{self.processor}, {self.vector_unit}, threads={self.threads}, generator {self.generator}"


def detect_conditions(threads: int | None, right_operand: str, backend: str = "cpu") -> Conditions:
    """Return the conditions of this process. `threads` is ignored for `backend="cuda"`."""
    if backend == "cuda":
        from workbench.backends.cuda.device import Device

        device = Device()
        processor = f"{device.name} ({device.multiprocessors} multiprocessors)"
        return Conditions(
            processor, GPU.name, 1, _digest_generator(device.software, _GPU_GENERATOR_SOURCES), right_operand
        )
    target = host(threads)
    return Conditions(
        _describe_processor(), target.name, target.threads, _digest_cpu_generator(), right_operand
    )


@cache
def _describe_processor() -> str:
    from llvmlite import binding

    models = []
    with suppress(OSError):  # on Linux, `platform` does not report the model
        models = re.findall(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text("latin-1"), re.MULTILINE)
    model = models[0] if models else platform.processor() or platform.machine()
    return f"{model.strip()} ({binding.get_host_cpu_name()}, {os.cpu_count()} CPUs)"


@cache
def _digest_cpu_generator() -> str:
    from llvmlite import binding

    return _digest_generator(str(binding.llvm_version_info), _CPU_GENERATOR_SOURCES)


def _digest_generator(compiler: str, paths: tuple[str, ...]) -> str:
    return hashlib.sha256((compiler + compute_source_digest(*paths)).encode()).hexdigest()[:12]
