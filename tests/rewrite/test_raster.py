"""Chains of data movement operators fuse into one Raster with identical values."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.support.oracle import assert_outputs_close, check_model, list_ops, run_onnxruntime
from tests.support.workloads.movement_chains import CHAINS, SPATIAL_PADS, TO_CHANNELS_LAST, build_chain


def make_counting_inputs(graph):
    return {name: array + 1 for name, array in wb.sample_inputs(graph, "counting").items()}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_is_one_node_and_one_kernel(name):
    graph = build_chain(CHAINS[name])
    fused = check_model(wb.to_onnx(graph), make_counting_inputs(graph), tolerance=0).graph
    assert list_ops(fused) == ["Raster"] and len(wb.compile(fused).kernels) == 1
    loaded = wb.load(wb.to_onnx(fused))
    assert list_ops(loaded) == ["Raster"] and loaded.nodes[0].attrs == fused.nodes[0].attrs


def test_each_element_is_written_once():
    fused = wb.optimize(build_chain(CHAINS["pad, transpose, slice"])).graph
    (kernel,) = wb.compile(fused).plan.steps
    assert (
        sum(entry.unscheduled.to_statement().size for entry in kernel.group.entries) == fused.outputs[0].size
    )


@pytest.mark.parametrize(
    ("function", "expected_ops"),
    [
        (lambda b, x: b.relu(b.transpose(b.transpose(x, TO_CHANNELS_LAST), (0, 3, 1, 2))), ["Relu"]),
        (lambda b, x: b.transpose(b.transpose(x, (1, 0, 2, 3)), TO_CHANNELS_LAST), ["Transpose"]),
        (lambda b, x: b.reshape(b.flatten(x), (4, -1)), ["Reshape"]),
        (lambda b, x: b.pad(b.pad(x, SPATIAL_PADS, 1), SPATIAL_PADS, 2), ["Pad", "Pad"]),
        (lambda b, x: b.tile(b.gather(x, [1, 0]), (1, 1, 1, 2)), ["Gather", "Tile"]),
        (lambda b, x: [t := b.transpose(x), b.tile(t, (1, 1, 1, 2))], ["Transpose", "Tile"]),
    ],
)
def test_chains_that_do_not_become_a_raster(function, expected_ops):
    graph = build_chain(function)
    assert (
        list_ops(check_model(wb.to_onnx(graph), make_counting_inputs(graph), tolerance=0).graph)
        == expected_ops
    )


def test_no_raster_is_created_for_onnxruntime():
    assert not wb.optimize(build_chain(CHAINS["two slices"]), backend="onnxruntime").steps


def build_random_chain(seed):
    random, b = np.random.default_rng(seed), wb.GraphBuilder()
    x = b.input("x", random.choice([1, 2, 3, 4, 4, 5, 6, 8], 3))
    for _ in range(random.integers(2, 5)):
        axis = int(random.integers(3))
        size, divisors = x.shape[axis], [n for n in range(1, 9) if x.size % n == 0]
        x = [
            lambda x=x: b.transpose(x, random.permutation(3)),
            lambda x=x, a=axis, n=size: b.slice(x, random.integers(n), n, a, random.integers(1, 3)),
            lambda x=x, a=axis: b.slice(x, -1, -99, a, -1),
            lambda x=x: b.pad(x, random.choice([0, 0, 1, 2], 6), -1),
            lambda x=x, a=axis: b.concat(x, b.input(f"z{x.name}", x.shape), axis=a),
            lambda x=x: b.tile(x, random.choice([1, 1, 2], 3)),
            lambda x=x, divisors=divisors: b.reshape(x, (random.choice(divisors), -1, 1)),
            lambda x=x: b.reshape(x, random.permutation(x.shape)),
        ][random.integers(8)]()
    return b.build(y=x)


@given(st.integers(0, 2**32))
def test_random_chains_preserve_every_element(seed):
    graph = build_random_chain(seed)
    inputs = wb.sample_inputs(graph)
    expected_outputs, fused = run_onnxruntime(wb.to_onnx(graph), inputs), wb.optimize(graph).graph
    for actual in (
        wb.run(fused, inputs),
        wb.run(fused, inputs, "reference"),
        run_onnxruntime(wb.to_onnx(fused), inputs),
    ):
        assert_outputs_close(actual, expected_outputs, 0)
