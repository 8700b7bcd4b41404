"""Array comparison, and what `verify` accepts and rejects on small graphs."""

import numpy as np
import pytest

import workbench as wb
from workbench.comparison.arrays import compare_arrays


def build_graph(function, dtype="float32"):
    b = wb.GraphBuilder()
    return b.build(y=function(b, b.input("x", (4, 5), dtype)))


@pytest.mark.parametrize(
    ("expected", "actual", "ok"),
    [
        ([1, 100], [1.001, 100], True),
        ([1, 100], [1.1, 100], False),
        ([1, np.nan], [1, np.nan], True),
        ([1, 2], [1, np.nan], False),
        ([1, np.nan], [1, 2], False),
        ([1, np.inf], [1, -np.inf], False),
        ([1, np.inf], [2, np.inf], False),
        ([1, -1e9], [2, -1e9], False),  # a mask must not set the scale
        ([0, 0], [0, 1e-20], False),
        ([1, 2], [[1, 2]], False),
    ],
)
def test_float_comparison(expected, actual, ok):
    assert compare_arrays("y", np.array(expected, "float32"), np.array(actual, "float32")).ok == ok


def test_integers_are_compared_exactly():
    assert not compare_arrays("y", np.array([2**60]), np.array([2**60 + 1])).ok


def test_signed_inputs_expose_a_dropped_relu():
    verification = wb.verify(build_graph(lambda b, x: b.relu(x)), build_graph(lambda b, x: b.identity(x)))
    x = wb.sample_inputs(build_graph(lambda b, x: x))["x"]
    assert not verification.ok and verification.mismatch.index == tuple(np.argwhere(x < 0)[0])
    assert verification.mismatch.expected == 0 and "should be 0" in repr(verification)


def test_explicit_inputs_are_used():
    pair = build_graph(lambda b, x: b.relu(x)), build_graph(lambda b, x: b.abs(x))
    assert wb.verify(*pair, inputs={"x": np.ones((4, 5), "float32")}).ok


def test_data_movement_is_compared_exactly():
    first, second = (build_graph(lambda b, x, v=v: b.pad(x, (1, 0, 0, 0), v)) for v in (1, 1 + 1e-6))
    assert not wb.verify(first, second).ok


def test_graphs_with_different_inputs_raise():
    with pytest.raises(wb.WorkbenchError, match="different inputs"):
        wb.verify(build_graph(lambda b, x: x), build_graph(lambda b, x: x, "int32"))


def test_random_indices_are_valid_and_varied():
    graph = build_graph(lambda b, x: b.gather(np.arange(50.0), b.reshape(x, -1)), "int64")
    indices = wb.sample_inputs(graph)["x"]
    assert indices.min() >= 0 and 8 < indices.max() < 50
    assert wb.verify(wb.compile(graph)).ok


def test_nan_outputs_do_not_hide_a_difference():
    first, second = (
        build_graph(lambda b, x, w=w: b.matmul(b.sqrt(b.reshape(x, -1)), np.full(20, w))) for w in (1, 2)
    )
    assert not wb.verify(first, second).ok


def test_generated_inputs_cross_a_clip_bound_and_cover_uint8():
    assert not wb.verify(build_graph(lambda b, x: b.relu(x)), build_graph(lambda b, x: b.clip(x, 0, 6))).ok
    pair = [
        build_graph(lambda b, x, t=t: b.cast(b.cast(x, to=t), to="int32"), "uint8") for t in ("uint8", "int8")
    ]
    assert not wb.verify(*pair).ok


def test_outputs_must_keep_their_order():
    b = wb.GraphBuilder()
    outputs = [b.relu(x := b.input("x", [3])), b.neg(x)]
    assert "list of outputs" in repr(wb.verify(b.build(outputs), b.build(outputs[::-1])))


def test_random_operators_use_equal_seeds_in_both_graphs():
    graph = build_graph(lambda b, x: b.add(b.identity(x), b.random_normal_like(x)))
    assert wb.verify(graph, wb.compile(wb.optimize(graph).graph)).ok
    assert not wb.verify(graph, build_graph(lambda b, x: b.sub(x, b.random_normal_like(x)))).ok


@pytest.mark.parametrize("value", [float("nan"), -1, "1e-3"])
def test_invalid_tolerance_raises(value):
    first, second = build_graph(lambda b, x: b.relu(x)), build_graph(lambda b, x: b.neg(x))
    with pytest.raises(wb.WorkbenchError, match="tolerance must be a number >= 0"):
        wb.verify(first, second, tolerance=value)
    with pytest.raises(wb.WorkbenchError, match="tolerance must be a number >= 0"):
        list(wb.verify_steps(wb.optimize(first, budget=0), tolerance=value))
