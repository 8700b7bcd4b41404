"""What this processor offers a kernel: the sizes of its data caches, and its peak rate of multiply-adds."""

import ctypes
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from workbench.backends.cpu.runtime.jit import JitLibrary, compile_object
from workbench.measure.timing import sample_call_times
from workbench.schedule.gpu.target import GpuTarget
from workbench.schedule.machine import Target
from workbench.support.formatting import format_count

_CACHE_DIRECTORY = Path("/sys/devices/system/cpu/cpu0/cache")
_NOMINAL_L1_BYTES = 32 << 10
_PEAK_ITERATIONS, _PEAK_SECONDS = 1 << 17, 0.04


class CacheLevel(NamedTuple):
    name: str
    size: int  # bytes
    is_nominal: bool = False


class PeakRate(NamedTuple):
    flops: float  # float32 operations a second
    basis: str  # how it was obtained


def detect_caches(target: Target) -> list[CacheLevel]:
    """Return the data caches of one core as Linux reports them, or else nominal ones. A GPU target has none."""
    if isinstance(target, GpuTarget):
        return []
    caches = []
    for directory in sorted(_CACHE_DIRECTORY.glob("index*")):
        with suppress(OSError, ValueError):
            kind, level, size = ((directory / name).read_text().strip() for name in ("type", "level", "size"))
            if kind != "Instruction":
                caches.append(CacheLevel(f"L{level}", int(size.removesuffix("K")) << 10))
    return caches or [CacheLevel("L1", _NOMINAL_L1_BYTES, True), CacheLevel("L2", target.cache_bytes, True)]


def _emit_peak_loop(lane_count: int, chain_count: int) -> str:
    """Return LLVM IR for a loop of `chain_count` independent vector multiply-adds, with no memory access in it."""
    vector, chains = f"<{lane_count} x float>", range(chain_count)
    multiply_add = f"{vector} @llvm.fmuladd.v{lane_count}f32"
    lines = [
        "define void @peak(ptr %data) {",
        "entry:",
        *(f"%{name} = load volatile {vector}, ptr %data, align 4" for name in ("a", "b")),
        *(f"%first{n} = load volatile {vector}, ptr %data, align 4" for n in chains),
        "br label %loop",
        "loop:",
        "%index = phi i64 [ 0, %entry ], [ %next, %loop ]",
        *(f"%old{n} = phi {vector} [ %first{n}, %entry ], [ %new{n}, %loop ]" for n in chains),
        *(f"%new{n} = call {multiply_add}({vector} %old{n}, {vector} %a, {vector} %b)" for n in chains),
        "%next = add i64 %index, 1",
        f"%more = icmp ult i64 %next, {_PEAK_ITERATIONS}",
        "br i1 %more, label %loop, label %exit",
        "exit:",
        *(f"store volatile {vector} %new{n}, ptr %data, align 4" for n in chains),
        "ret void",
        "}",
        f"declare {multiply_add}({vector}, {vector}, {vector})",
    ]
    return "\n".join(lines)


@cache
def _load_peak_loop(lane_count: int, chain_count: int) -> JitLibrary:
    return JitLibrary([compile_object(_emit_peak_loop(lane_count, chain_count))])


def measure_peak_rate(target: Target) -> PeakRate:
    """Return the best rate of a loop of multiply-adds on one core, times `target.threads`. A GPU's is nominal."""
    if isinstance(target, GpuTarget):
        return PeakRate(target.flops, "nominal, for an H100")
    lane_count, chain_count = target.vector_bytes // 4, target.registers * 3 // 4
    address = _load_peak_loop(lane_count, chain_count).get_address("peak")
    call = partial(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address), (ctypes.c_float * lane_count)())
    flops = 2 * lane_count * chain_count * _PEAK_ITERATIONS / min(sample_call_times(call, _PEAK_SECONDS))
    scaling = f" × {format_count(target.threads, 'thread')}" * (target.threads > 1)
    return PeakRate(flops * target.threads, f"measured on one core{scaling}")
