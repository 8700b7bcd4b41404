"""Generated `.mlgo` files, GEMM shapes and timings."""

import random
from itertools import product

import numpy as np

from workbench import heuristics as mlgo
from workbench.heuristics import Branch, Heuristics, Key, Timings, Tree

TILES = list(product((1, 2, 4, 6, 8, 12), (16, 32, 64)))
CONFIGS = [
    config(m0, n0, 4)
    for config in (mlgo.NativeConfig, mlgo.ReshapedOnlyRhsConfig, mlgo.ReshapedConfig)
    for m0, n0 in TILES
]


def draw_gemm_shapes(count, seed):
    """Return `count` rows of (m, n, k, 1), log-uniform: m from 1, and n and k from 16, up to 2,048."""
    logs = np.random.default_rng(seed).uniform((0, 4, 4, 0), (11, 11, 11, 0), (count, 4))
    return np.rint(2**logs).astype(int)


def make_balanced_file(node_count, kind, shapes):
    """Return a full tree that halves `shapes` at each branch, so that queries spread over all its leaves."""
    rng = random.Random(0)
    values = mlgo.feature_values(*shapes.T)
    options = [config for config in CONFIGS if config.gemm_type.config_kind == kind] or list(mlgo.GemmType)
    nodes, rows_by_node = {}, {0: np.arange(len(shapes))}
    for node in range(node_count):
        rows = rows_by_node.pop(node)
        if 2 * node + 2 >= node_count:
            nodes[node] = rng.choice(options)
            continue
        feature = rng.choice([name for name in mlgo.FEATURES if name != "b"])
        column = values[feature][rows]
        threshold = np.median(column) if len(rows) else 1
        nodes[node] = Branch(feature, "<=", float(threshold), 2 * node + 1, 2 * node + 2)
        rows_by_node[2 * node + 1], rows_by_node[2 * node + 2] = (
            rows[column <= threshold],
            rows[column > threshold],
        )
    return Heuristics((Tree(Key(kind, "g76", "f32"), nodes),))


def simulate_seconds(shapes, config):
    """Model a CPU with 32 registers of 16 lanes, including tile padding, spills, cache misses and packing."""
    m, n, k, _ = shapes.T
    vectors = config.n0 // 16
    step_cycles = max(config.m0 * vectors / 2, (config.m0 + vectors) / 1.6, 4) + 0.3
    if config.m0 * vectors + vectors + 1 > 32:
        step_cycles *= 2.5
    cycles = (
        np.ceil(m / config.m0) * np.ceil(n / config.n0) * (k * step_cycles + 2 * config.m0 * vectors + 10)
    )
    if config.gemm_type == "native":
        cycles *= 1 + 0.9 / (1 + 60_000 / (n * k))
    else:
        cycles += n * k / 6
    if config.gemm_type == "reshaped":
        cycles += m * k / 4
    else:
        cycles *= 1 + 0.3 / (1 + 100_000 / (m * k))
    return (cycles + 300) / 3e9


def simulate_timings(count, seed, noise=0.0, unmeasured=0.0):
    rng = np.random.default_rng(seed)
    shapes = draw_gemm_shapes(count, seed)
    return Timings.from_rows(
        (shape, config, seconds * rng.lognormal(0, noise))
        for config in CONFIGS
        for shape, seconds in zip(shapes.tolist(), simulate_seconds(shapes, config))
        if rng.random() >= unmeasured
    )


def make_chain_file(depth):
    """Return a degenerate tree: leaf 2i + 1 matches m = i + 1, and the last leaf every larger m."""
    nodes = {2 * depth: (8, 8, 8)}
    for level in range(depth):
        nodes[2 * level] = Branch("m", "<=", level + 1.0, 2 * level + 1, 2 * level + 2)
        nodes[2 * level + 1] = (1 + level % 8, 4, 4)
    return Heuristics((Tree(Key("gemm-config-native", "g76", "f32"), nodes),))


SAMPLE_MLGO = """<header>
gemm-version, [1,2,1]
ip-type, gpu
</header>
<heuristics-table>
0, g76, 8, f32, best-performance, static, gemm-type, [m,n,k,b]
1, g76, 8, f32, best-performance, static, gemm-config-reshaped, [m,n,k,b]
</heuristics-table>
<heuristic, 0>
b, 0, var, m, ==, num, 100, 1, 2
l, 1, gemm-type, native
b, 2, var, r_mn, >=, num, 2., 3, 4
l, 3, gemm-type, reshaped-only-rhs
l, 4, gemm-type, reshaped
</heuristic>
<heuristic, 1>
b, 0, var, k, <=, num, 128., 1, 2
l, 1, gemm-config-reshaped, [4,4,2,2,3,1,0,1,0]
b, 2, var, k, <, num, 50., 3, 4
l, 3, gemm-config-reshaped, [2,4,4,1,1,0,0,1,0]
l, 4, gemm-config-reshaped, [12,4,4,1,1,0,0,1,0]
</heuristic>
"""
