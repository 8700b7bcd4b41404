"""Folding a scale into weights keeps every channel's precision, and every NaN and infinity."""

import numpy as np
import pytest

import workbench as wb
from tests.support.oracle import list_ops, make_random_array

CONTRACTIONS = {
    "Conv": lambda b, x, w: b.conv(b.reshape(x, shape=(4, -1, 1, 1)), w.T[..., None, None]),
    "ConvTranspose": lambda b, x, w: b.conv_transpose(b.reshape(x, shape=(4, -1, 1, 1)), w[..., None, None]),
    "Gemm": lambda b, x, w: b.gemm(x, w.T, transB=1),
    "MatMul": lambda b, x, w: b.matmul(x, w),
}


def run_before_and_after(op, data, weights, *scales):
    b = wb.GraphBuilder()
    result = CONTRACTIONS[op](b, b.input("x", data.shape, data.dtype.name), weights)
    for scale in scales:
        result = b.mul(result, np.array(scale, data.dtype).reshape(-1, *[1] * (len(result.shape) - 2)))
    graph = b.build(y=result)
    optimized = wb.optimize(graph, backend="onnxruntime", budget=0).graph
    return *(wb.run(g, {"x": data}, "reference")["y"].reshape(4, -1) for g in (graph, optimized)), optimized


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("op", CONTRACTIONS)
def test_small_channel_keeps_its_precision(op, dtype):
    limits = np.finfo(dtype)
    data = abs(make_random_array(4, 16, dtype=dtype)) * 1000
    weights = abs(make_random_array(16, 2, dtype=dtype)) / 1000
    expected, actual, _ = run_before_and_after(op, data, weights, [1, limits.tiny])
    np.testing.assert_allclose(actual, expected, rtol=4 * limits.eps)


@pytest.mark.parametrize("op", CONTRACTIONS)
def test_small_weight_times_a_large_or_infinite_input_is_preserved(op):
    data, weights = np.zeros((4, 2), "float16"), np.float16([[1, 1], [1e-4, 1e-4]])
    data[:, 1] = 60000, np.inf, -np.inf, 1000
    expected, actual, _ = run_before_and_after(op, data, weights, [1e-4, 1])
    np.testing.assert_allclose(actual, expected, rtol=4e-3)


@pytest.mark.parametrize("scales", [[0], [np.inf], [np.nan], [300], [1e-3, 1e-3]])
def test_overflow_and_non_finite_scales_give_the_same_values(scales):
    data, weights = np.float16([[0, 0], [1e-3, 0], [300, 300], [1, -1]]), np.float16([[300, 1], [300, 1]])
    if len(scales) > 1:
        data[2] = 50
    expected, actual, _ = run_before_and_after("MatMul", data, weights, *([scale] for scale in scales))
    np.testing.assert_allclose(actual, expected, rtol=4e-3, atol=1e-7)


def test_chain_of_scales_may_underflow_where_its_result_does_not():
    data, weights = np.ones((4, 2), "float32"), np.full((2, 2), 1e30, "float32")
    expected, actual, _ = run_before_and_after("MatMul", data, weights, [1, 1e-25], [1, 1e-25])
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("op", CONTRACTIONS)
def test_ordinary_float16_scale_is_folded(op):
    data, weights = make_random_array(4, 16, dtype="float16"), make_random_array(16, 2, dtype="float16")
    expected, actual, optimized = run_before_and_after(op, data, weights, [0.3, -7])
    assert "Mul" not in list_ops(optimized)
    assert (abs(actual - expected).max(0) < 4e-3 * abs(expected).max(0)).all()
