"""Compares the transposes left by layout inference with those left by onnxruntime, and times the inference."""

import argparse
import sys
from pathlib import Path
from time import perf_counter

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

import workbench as wb
from tests.support.workloads.channels_last import build_channels_last_graph, measure_onnxruntime_transposes
from workbench.rewrite.layout import transposed_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=300, help="the number of random graphs")
    parser.add_argument("--scale", type=float, default=1, help="scales the size of the two timed graphs")
    args = parser.parse_args()
    graphs = [build_channels_last_graph(seed, 24, branching=True) for seed in range(args.graphs)]
    original_bytes = np.array([transposed_bytes(graph) for graph in graphs])
    onnxruntime_bytes = np.array([measure_onnxruntime_transposes(graph) for graph in graphs])
    workbench_bytes = np.array([transposed_bytes(wb.infer_layout(graph).graph) for graph in graphs])
    print(f"Bytes moved by transposes in {len(graphs)} random branching graphs:")
    for name, byte_counts in (
        ("before", original_bytes),
        ("onnxruntime", onnxruntime_bytes),
        ("workbench", workbench_bytes),
    ):
        print(f"  {name:<12}{byte_counts.sum():>12,}")
    savings = onnxruntime_bytes - workbench_bytes
    print(f"  fewer than onnxruntime in {(savings > 0).sum()}, more in {(savings < 0).sum()}")
    for branching, operator_count in ((False, 5100), (True, 8900)):
        graph = build_channels_last_graph(0, round(operator_count * args.scale), branching)
        start = perf_counter()
        result = wb.infer_layout(graph)
        print(f"{len(graph.nodes):,} nodes in {perf_counter() - start:.2f} s, {len(result.steps):,} steps")


if __name__ == "__main__":
    main()
