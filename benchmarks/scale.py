"""Measures how `load`, `optimize` and `save` scale with the node count, and their memory relative to the weights.

Usage: python benchmarks/scale.py nodes [PATTERN] | memory [MIB]. Memory is measured in a new process, on Linux."""

import argparse
import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import onnx

import workbench as wb
from tests.support.workloads.large_models import (
    KINDS,
    MOVEMENT_KINDS,
    SPLIT_KINDS,
    WIDE_KINDS,
    make_heavy_model,
    make_long_model,
)

KINDS += ["constants", "opaque"]
WIDE_KINDS += ["wide matmuls", *SPLIT_KINDS]
KINDS += MOVEMENT_KINDS + WIDE_KINDS


def measure_phases(path):
    """Return the CPU seconds of `load`, `optimize` and `save` on the model at `path`."""
    timestamps = [time.process_time()]
    graph = wb.load(path)
    timestamps.append(time.process_time())
    result = wb.optimize(graph, budget=0)
    timestamps.append(time.process_time())
    wb.save(result.graph, path)
    return np.diff([*timestamps, time.process_time()])


def report_time_scaling(directory, pattern, node_count):
    print(f"| graph | load, optimize, save: {node_count // 10:,} nodes | {node_count:,} nodes | growth |")
    for kind in (kind for kind in KINDS if re.search(pattern, kind)):
        timings = []
        for count in (20, node_count // 10, node_count):  # the first is a warm-up
            onnx.save(make_long_model(kind, count), directory / "long.onnx")
            timings.append(measure_phases(directory / "long.onnx"))
        columns = [", ".join(f"{seconds:.2f}" for seconds in times) for times in timings[1:]]
        print(f"| {kind} | {' | '.join(columns)} | {timings[2].sum() / timings[1].sum():.1f} |", flush=True)


def read_peak_mebibytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure_memory(path, mebibytes):
    wb.run(wb.optimize(wb.load(make_heavy_model(1)), budget=0).graph, {"t0": np.zeros((1, 256), np.float32)})
    baseline = read_peak_mebibytes()

    def print_peak(phase):
        print(
            f"after {phase}: peak {(read_peak_mebibytes() - baseline) / mebibytes:.2f} times the weights",
            flush=True,
        )

    graph = wb.load(path)
    print_peak("load")
    result = wb.optimize(graph, budget=0)
    print_peak(f"optimize ({len(result.steps)} steps)")
    wb.save(result.graph, path)
    print_peak(f"save over the input ({sorted(file.name for file in path.parent.iterdir())})")
    inputs = wb.sample_inputs(graph)
    (actual,) = wb.run(result.graph, inputs).values()
    print_peak("compile and run")
    del graph, result
    (expected,) = wb.run(wb.load(path), inputs, "onnxruntime").values()
    print_peak(
        f"running the saved file on onnxruntime, which differs by {np.abs(actual - expected).max():.0e}"
    )


def report_memory(directory, mebibytes):
    path = directory / "heavy.onnx"
    onnx.save(make_heavy_model(mebibytes), path, save_as_external_data=mebibytes > 2000, location="heavy.bin")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(measure_memory, path, mebibytes).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    nodes_parser = commands.add_parser("nodes")
    nodes_parser.add_argument("pattern", nargs="?", default="", help="selects kinds of graph")
    nodes_parser.add_argument("--nodes", type=int, default=20_000, help="in the largest graph")
    commands.add_parser("memory").add_argument("mebibytes", nargs="?", type=int, default=256)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if args.command == "nodes":
            report_time_scaling(Path(directory), args.pattern, args.nodes)
        else:
            report_memory(Path(directory), args.mebibytes)


if __name__ == "__main__":
    main()
