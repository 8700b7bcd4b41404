"""Times loading and querying `.mlgo` files, and scores fitted trees: `python benchmarks/heuristics.py [--quick]`.

The trees are scored on a simulated CPU, which gives exact times for shapes outside the training set."""

import argparse
import gc
import sys
import timeit
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

from tests.support.workloads.decision_trees import draw_gemm_shapes, make_balanced_file, simulate_timings
from workbench import heuristics as mlgo
from workbench.heuristics import Heuristics


def measure_min_seconds(call, repeat=3):
    # timeit disables garbage collection, which would understate the parser's time.
    return min(timeit.repeat(call, gc.enable, number=1, repeat=repeat))


def report_speed(node_count, query_count):
    shapes = draw_gemm_shapes(query_count, 0)
    for kind in "gemm-type", "gemm-config-reshaped":
        text = make_balanced_file(node_count, kind, shapes).dumps()
        seconds = measure_min_seconds(lambda text=text: Heuristics.parse(text))
        print(f"load {node_count:,} nodes of {kind}: {seconds:.2f} s")
    deep_file = make_balanced_file(2**13 - 1, kind, shapes)
    tree_key = {"kind": kind, "target": "g76", "dtype": "f32"}
    sizes = dict(zip("mnkb", shapes.T.copy()))
    seconds = measure_min_seconds(lambda: deep_file.query_many(**tree_key, **sizes))
    print(f"{query_count:,} queries at depth 12: {seconds:.2f} s")
    query_seconds = measure_min_seconds(lambda: deep_file.query(**tree_key, m=64, n=64, k=64), 100)
    print(f"one query at depth 12: {1e6 * query_seconds:.0f} µs")
    small_file = make_balanced_file(1023, kind, shapes)
    print(f"findings on 1,023 nodes: {measure_min_seconds(lambda: mlgo.findings(small_file)):.2f} s")


def report_regret(seed_count):
    test_timings = simulate_timings(1000, 100)
    for count, noise, unmeasured in (100, 0.05, 0), (300, 0.05, 0), (300, 0.15, 0), (300, 0.05, 0.7):
        scores = []
        for seed in range(seed_count):
            timings = simulate_timings(count, seed, noise, unmeasured)
            start = timeit.default_timer()
            fitted = mlgo.fit(timings, target="avx512")
            seconds = timeit.default_timer() - start
            regret = mlgo.regret(fitted, test_timings, target="avx512").geometric_mean
            leaf_count = sum(len(tree.leaves) for tree in fitted.trees)
            scores.append((regret - 1, leaf_count, seconds))
        regret, leaf_count, seconds = np.median(scores, axis=0)
        print(
            f"{count} shapes, {noise:.0%} noise, {unmeasured:.0%} unmeasured: "
            f"regret {regret:.1%}, {leaf_count:.0f} leaves, fitted in {seconds:.1f} s"
        )
    single_regret = mlgo.regret_of(mlgo.best_single(test_timings), test_timings)
    print(f"best single configuration: regret {single_regret.geometric_mean - 1:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use smaller files and one seed")
    is_quick = parser.parse_args().quick
    report_speed(*((999, 10**4) if is_quick else (99_999, 10**6)))
    report_regret(1 if is_quick else 3)
