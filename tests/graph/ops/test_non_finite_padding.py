"""Non-finite factors over padding: a padded read is multiplied, and a guarded term is skipped, on every backend."""

import sys

import numpy as np
import pytest

import workbench as wb
from tests.support import fake_cupy
from tests.support.oracle import (
    assert_outputs_close,
    make_onnx_model,
    make_onnx_node,
    make_random_array,
    run_onnxruntime,
)

BACKENDS = ["reference", "cpu", *["cuda"] * (sys.platform == "linux")]
WINDOW = "X[n, c, h + r - 1, w + s - 1] * W[f, c, r, s]"


@pytest.fixture(autouse=True)
def cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", fake_cupy.FakeCupy())


def make_non_finite_array(*shape, dtype="float32"):
    array = make_random_array(*shape, dtype=dtype)
    array.flat[[0, array.size // 2, -1]] = np.inf, np.nan, -np.inf
    return array


def assert_backends_match(graph, inputs, expected_outputs):
    assert 0 < np.isfinite(expected_outputs["y"]).mean() < 1
    for backend in BACKENDS:
        assert_outputs_close(wb.run(graph, inputs, backend), expected_outputs)


def build_formula(text, data, weights, is_constant, **options):
    b = wb.GraphBuilder()
    operand = weights if is_constant else b.input("W", weights.shape)
    graph = b.build(y=b.formula(text, X=b.input("X", data.shape), W=operand, **options))
    return graph, {"X": data} if is_constant else {"X": data, "W": weights}


def compute_convolution(data, weights, skips_padding):
    padding = [(0, 0), (0, 0), (1, 1), (1, 1)]
    windows, is_in_range = (
        np.lib.stride_tricks.sliding_window_view(np.pad(array, padding), (3, 3), (2, 3))[:, None]
        for array in (data, np.ones(data.shape, bool))
    )
    with np.errstate(invalid="ignore"):
        terms = windows * weights[:, :, None, None]
        return np.where(is_in_range | (not skips_padding), terms, 0).sum((2, 5, 6), dtype="float32")


def check_against_onnxruntime(op, data_shape, weight_shape, attributes, is_constant):
    inputs, weights = {"x": make_random_array(*data_shape)}, {"w": make_non_finite_array(*weight_shape)}
    inputs |= {} if is_constant else weights
    proto = make_onnx_model(
        [make_onnx_node(op, ["x", "w"], ["y"], **attributes)], inputs, weights if is_constant else {}
    )
    graph, expected_outputs = wb.load(proto), run_onnxruntime(proto, inputs)
    assert_backends_match(graph, inputs, expected_outputs)
    assert_outputs_close(
        run_onnxruntime(wb.to_onnx(wb.optimize(graph, budget=0).graph), inputs), expected_outputs
    )


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize(
    ("data_shape", "weight_shape", "attributes"),
    [
        ((1, 8, 4, 4), (32, 8, 3, 3), {"pads": [1] * 4}),
        ((1, 4, 1, 2), (8, 4, 5, 5), {"pads": [2] * 4}),
    ],
)
def test_conv_multiplies_its_padding(data_shape, weight_shape, attributes, is_constant):
    check_against_onnxruntime("Conv", data_shape, weight_shape, attributes, is_constant)


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize("size", [1, 4, 18])
def test_formula_multiplies_its_fill(size, is_constant):
    data, weights = make_random_array(1, 8, size, size), make_non_finite_array(32, 8, 3, 3)
    text = f"y[n, f, h, w] = sum[c, r, s]({WINDOW})"
    graph, inputs = build_formula(text, data, weights, is_constant, fill=0)
    assert_backends_match(graph, inputs, {"y": compute_convolution(data, weights, skips_padding=False)})


@pytest.mark.parametrize("is_constant", [True, False])
def test_formula_skips_a_guarded_term(is_constant):
    data, weights = make_random_array(1, 8, 5, 5), make_non_finite_array(32, 8, 3, 3)
    text = f"y[n, f, h < 5, w < 5] = sum[c, r, s]({WINDOW} if 1 <= h + r < 6 and 1 <= w + s < 6 else 0)"
    graph, inputs = build_formula(text, data, weights, is_constant)
    expected_outputs = {"y": compute_convolution(data, weights, skips_padding=True)}
    assert_backends_match(graph, inputs, expected_outputs)
    assert_outputs_close(run_onnxruntime(wb.to_onnx(graph), inputs), expected_outputs)


def test_function_of_finite_weights_is_not_assumed_finite():
    data, weights = make_random_array(1, 8, 4, 4), make_random_array(32, 8, 3, 3)
    weights[0, 0, 0, 0] = 0
    text = "y[n, f, h, w] = sum[c, r, s](X[n, c, h + r - 1, w + s - 1] * (1 / W[f, c, r, s]))"
    graph, inputs = build_formula(text, data, weights, True, fill=0)
    with np.errstate(divide="ignore"):
        assert_backends_match(
            graph, inputs, {"y": compute_convolution(data, 1 / weights, skips_padding=False)}
        )


@pytest.mark.parametrize(
    ("rows", "width", "columns", "dilation"),
    [(100, 7, 1, 1), (100, 7, 3, 2), (100, 7, 32, 1), (601, 30, 128, 3)],
)
@pytest.mark.parametrize("op", ["g2bmm", "gbmm"])
def test_band_multiplies_out_of_range_rows_and_reads_only_the_band(op, rows, width, columns, dilation):
    left = make_non_finite_array(1, rows, columns if op == "g2bmm" else 2 * width + 1)
    if op == "gbmm":  # at each end, the last out-of-range tap and the first in-range tap
        left[0, [dilation - 1, dilation], width - 1] = left[0, [-dilation, -dilation - 1], width + 1] = np.inf
    right = make_random_array(1, rows, columns)
    right[0, rows // 3, 0] = np.inf
    padded = np.pad(right, [(0, 0), (width * dilation,) * 2, (0, 0)])
    windows = padded[:, np.arange(rows)[:, None] + dilation * np.arange(2 * width + 1)]
    with np.errstate(invalid="ignore"):
        result = (left[:, :, None] * windows).sum(3) if op == "g2bmm" else (left[..., None] * windows).sum(2)
    b = wb.GraphBuilder()
    operands = b.input("a", left.shape), b.input("b", right.shape)
    graph = b.build(y=getattr(b, op)(*operands, width=width, dilation=dilation))
    assert_backends_match(graph, {"a": left, "b": right}, {"y": result})


def test_finite_constant_weights_still_skip_padding():
    graph, _ = build_formula(
        f"y[n, f, h, w] = sum[c, r, s]({WINDOW})",
        make_random_array(1, 32, 4, 4),
        make_random_array(32, 32, 3, 3),
        True,
        fill=0,
    )
    assert "padding" in wb.compile(graph).kernels[-1].detail


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize(
    ("data_shape", "weight_shape", "attributes"),
    [
        ((1, 8, 4, 5), (8, 16, 3, 3), {"strides": [2, 2], "pads": [1, 0, 1, 0], "output_padding": [1, 1]}),
        ((1, 4, 2, 18), (4, 3, 3, 3), {"dilations": [2, 1], "group": 2}),
        ((1, 4, 1, 1), (4, 8, 4, 4), {}),
        ((2, 3, 5), (3, 2, 2), {"strides": [3]}),
    ],
)
def test_conv_transpose_skips_taps_without_an_input_element(
    data_shape, weight_shape, attributes, is_constant
):
    check_against_onnxruntime("ConvTranspose", data_shape, weight_shape, attributes, is_constant)
