"""Measures how long each slow call delays Ctrl-C: the longest gap between handlers of a signal sent every 20 ms.

Usage: python benchmarks/interrupts.py [PATTERN]. It needs Unix's interval timer."""

import argparse
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import onnx

import workbench as wb
from tests.support.workloads import large_models


def measure_signal_latency(call):
    """Return the longest interval in which no signal handler ran, and the duration of `call`, in CPU seconds."""
    timestamps = [time.process_time()]
    signal.signal(signal.SIGALRM, lambda *_: timestamps.append(time.process_time()))
    signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
    try:
        call()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    timestamps.append(time.process_time())
    return np.diff(timestamps).max(), timestamps[-1] - timestamps[0]


def generate_calls(directory, node_count, mebibytes, matrix_size):
    """Yield (name, call) for each call to measure."""
    onnx.save(
        large_models.make_long_model("residual, opset 11", node_count), long_path := directory / "long.onnx"
    )
    onnx.save(
        large_models.make_heavy_model(mebibytes, chain_length=1), heavy_path := directory / "heavy.onnx"
    )
    for name, path in ((f"{node_count:,} nodes", long_path), (f"{mebibytes} MiB", heavy_path)):
        yield f"load, {name}", lambda path=path: wb.load(path)
        graph = wb.load(path)
        yield f"optimize, {name}", lambda graph=graph: wb.optimize(graph, budget=0)
        yield f"save, {name}", lambda graph=graph: wb.save(graph, directory / "saved.onnx")
        yield f"draw, {name}", graph._repr_svg_
        yield f"verify, {name}", lambda graph=graph: wb.verify(graph, graph)
        for backend in ("cpu", "onnxruntime"):
            yield (
                f"compile for {backend}, {name}",
                lambda graph=graph, backend=backend: wb.compile(graph, backend),
            )
    b = wb.GraphBuilder()
    x = b.input("x", (matrix_size, matrix_size))
    graph = b.build(b.reduce_sum(b.erf(b.atan(b.matmul(x, x)))))
    for backend in ("cpu", "reference", "onnxruntime"):
        yield (
            f"run on {backend}, {2 * matrix_size**3 / 1e9:.0f} GFLOP",
            lambda backend=backend: wb.run(graph, wb.sample_inputs(graph), backend),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--nodes", type=int, default=20_000)
    parser.add_argument("--mebibytes", type=int, default=512, help="of weights")
    parser.add_argument("--matrix-size", type=int, default=5000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        for name, call in generate_calls(Path(directory), args.nodes, args.mebibytes, args.matrix_size):
            if re.search(args.pattern, name):
                latency, seconds = measure_signal_latency(call)
                print(f"{name:45} signal delayed for {latency:5.2f} of {seconds:5.1f} s", flush=True)


if __name__ == "__main__":
    main()
