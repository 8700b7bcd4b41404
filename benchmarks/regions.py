"""Measures how often and how fast two operators' regions fuse: `python benchmarks/regions.py`.

Each result is checked by enumerating elements, independently of the stride arithmetic under test."""

import argparse
import math
import sys
import timeit
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

from tests.support.workloads.region_pairs import (
    build_address_map,
    compose_address_maps,
    generate_random_pairs,
    is_one_region,
)
from workbench.regions import fuse

LARGE_AXIS_SIZES = (960, 999, 1000, 1001, 1024)


def time_fusions(pairs):
    """Return the fusion of each pair, and the minimum of three timings of it in microseconds."""
    fusions = [fuse(*pair) for pair in pairs]
    times = [1e6 * min(timeit.repeat(partial(fuse, *pair), number=1, repeat=3)) for pair in pairs]
    return fusions, times


def print_summary(title, fusions, times):
    counts = [math.inf if fusion.regions is None else len(fusion.regions) for fusion in fusions]
    print(f"{len(fusions):,} pairs, {title}")
    for label, max_count in ("nothing to copy", 0), ("at most one region", 1), ("at most 8 regions", 8):
        print(f"  {label:<24}{np.mean(np.less_equal(counts, max_count)):.2%}")
    median, p99, worst = np.percentile(times, [50, 99, 100])
    print(
        f"  {'time of a pair':<24}median {median:.0f} µs, 99th percentile {p99:.0f} µs, worst {worst:.0f} µs"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--pairs", type=int, default=5000, help="small pairs; a tenth as many large ones follow"
    )
    pair_count = parser.parse_args().pairs
    pairs = list(generate_random_pairs(pair_count))
    fusions, times = time_fusions(pairs)
    print_summary("axis sizes from 1 to 16", fusions, times)
    wrong_count = fusible_count = missed_count = 0
    for (first, second), fusion in zip(pairs, fusions):
        expected = compose_address_maps([first], [second])
        wrong_count += fusion.regions is not None and build_address_map(fusion.regions) != expected
        if is_one_region(expected):
            fusible_count += 1
            missed_count += fusion.regions is None or len(fusion.regions) > 1
    print(
        f"  {'by enumeration':<24}{wrong_count} wrong; "
        f"{fusible_count / len(pairs):.2%} are one region, {missed_count} missed"
    )
    print_summary(
        "about 10^9 elements",
        *time_fusions(list(generate_random_pairs(max(pair_count // 10, 1), LARGE_AXIS_SIZES))),
    )


if __name__ == "__main__":
    main()
