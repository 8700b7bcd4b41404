"""Measures the two roofline ceilings of this CPU: peak multiply-add throughput and memory bandwidth."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import numpy as np

import workbench as wb
from workbench.backends.cpu.codegen.llvm_builder import (
    I64,
    POINTER,
    FunctionBuilder,
    LlvmType,
    LlvmValue,
    make_literal,
)
from workbench.backends.cpu.runtime.jit import JitLibrary, compile_object
from workbench.schedule.machine import host

ACCUMULATOR_COUNT = 12  # enough independent dependency chains to saturate two FMA units


def measure_peak_flops(threads):
    """Return the float32 FLOP/s of a loop of multiply-adds on registers."""
    vector_type = LlvmType("float", host().vector_bytes // 4)
    builder = FunctionBuilder("define void @peak(i64 %steps, ptr %data) nounwind")
    pointers = [
        builder.offset_pointer(LlvmValue("%data", POINTER), str(vector_type), make_literal(n))
        for n in range(ACCUMULATOR_COUNT + 1)
    ]
    factor, *accumulators = (builder.emit_load(pointer, vector_type, 4) for pointer in pointers)
    with builder.open_loop("step", make_literal(0), LlvmValue("%steps", I64), accumulators) as state:
        state.values = [
            builder.call_intrinsic("fmuladd", accumulator, factor, factor) for accumulator in state.values
        ]
    for pointer, accumulator in zip(pointers[1:], state.values):
        builder.emit_effect(f"store {accumulator}, {pointer}, align 4")
    library, iteration_count = JitLibrary([compile_object(str(builder))]), 10_000_000
    call = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)(library.get_address("peak"))
    data, times = np.full((threads, ACCUMULATOR_COUNT + 1, vector_type.lanes), 0.5, "float32"), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(31):
            start = perf_counter()
            list(pool.map(lambda thread_data: call(iteration_count, thread_data.ctypes.data), data))
            times.append(perf_counter() - start)
    return threads * iteration_count * ACCUMULATOR_COUNT * vector_type.lanes * 2 / min(times)


def measure_bandwidth(threads):
    """Return the bytes read and written per second by a streaming copy of 256 MiB."""
    b = wb.GraphBuilder()
    x = b.input("x", (64 << 20,))
    program = wb.compile(b.build(b.identity(x)), threads=threads)
    return 2 * x.nbytes / min(wb.benchmark(program, seconds=0.5)["cpu"].samples)
