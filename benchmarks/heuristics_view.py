"""Measures the Python latency of the heuristics view: `python benchmarks/heuristics_view.py`."""

import argparse
import random
import sys
from pathlib import Path
from time import perf_counter

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

from tests.support.workloads.decision_trees import (
    draw_gemm_shapes,
    make_balanced_file,
    make_chain_file,
    simulate_timings,
)
from workbench.heuristics import fit
from workbench.widgets import HeuristicsView


def measure_milliseconds(call, *arguments):
    start = perf_counter()
    call(*arguments)
    return 1000 * (perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=99_999, help="an odd node count for the largest tree")
    parser.add_argument("--moves", type=int, default=50, help="of each slider")
    args = parser.parse_args()
    rng = random.Random(0)
    files = {
        "fitted trees": fit(simulate_timings(200, 0, 0.05), target="avx512"),
        "depth 1,000": make_chain_file(1000),
        f"{args.nodes:,} nodes": make_balanced_file(
            args.nodes, "gemm-config-reshaped", draw_gemm_shapes(200_000, 0)
        ),
    }
    HeuristicsView(make_chain_file(1))  # imports matplotlib
    for name, heuristics in files.items():
        open_ms = measure_milliseconds(HeuristicsView, heuristics)
        view, slider_ms = HeuristicsView(heuristics), []
        for size in "mnkb" * args.moves:
            slider = view.shape_controls.sliders[size]
            position = rng.choice(
                [position for position in range(slider.max + 1) if position != slider.value]
            )
            slider_ms.append(measure_milliseconds(setattr, slider, "value", position))
            assert not view.error, view.error
        edit_ms = measure_milliseconds(view.set_threshold, 0, 123)
        print(
            f"{name}: slider {np.median(slider_ms):.0f} ms (median), {np.percentile(slider_ms, 99):.0f} ms (99%), "
            f"{max(slider_ms):.0f} ms (slowest of {len(slider_ms)}); "
            f"opening {open_ms:.0f} ms; edit {edit_ms:.0f} ms"
        )


if __name__ == "__main__":
    main()
