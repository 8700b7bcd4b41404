"""Sums of products with non-finite factors equal term-by-term evaluation, in the reference and when saved."""

import numpy as np
import onnx
import pytest

import workbench as wb
from tests.support.oracle import assert_outputs_close, make_random_array, run_onnxruntime

VALUES = [1, 2, -1, -3, 0, np.inf, -np.inf, np.nan]
pytestmark = pytest.mark.filterwarnings("ignore:invalid value")


def build_formula(text, inputs, **options):
    builder = wb.GraphBuilder()
    tensors = {name: builder.input(name, array.shape, array.dtype) for name, array in inputs.items()}
    return builder.build(builder.formula(text, **tensors, **options))


def assert_output_equals(graph, inputs, expected_output, backends=("reference", "onnxruntime")):
    expected_outputs = {graph.outputs[0].name: expected_output}
    for backend in backends:
        assert_outputs_close(wb.run(graph, inputs, backend), expected_outputs)
    if "onnxruntime" in backends:
        saved = wb.to_onnx(graph)
        onnx.checker.check_model(saved, full_check=True)
        assert_outputs_close(run_onnxruntime(saved, inputs), expected_outputs)


@pytest.mark.parametrize("is_skipped", [False, True])
def test_tap_that_reads_only_padding(is_skipped):
    x, w = make_random_array(2, 4), make_random_array(2, 13)
    w[0, 0] = np.inf
    term = "x[n, i + k - 6] * w[n, k]" + " if i + k >= 6 else 0" * is_skipped
    graph = build_formula(f"y[n, i < 4] = sum[k]({term})", {"x": x, "w": w}, fill=0)
    padded = np.pad(x, [(0, 0), (6, 6)])
    output = sum(padded[:, k : k + 4] * w[:, k, None] for k in range(is_skipped, 13))
    assert_output_equals(graph, {"x": x, "w": w}, output)


@pytest.mark.parametrize(
    ("row_count", "width", "dilation", "dtype"),
    [(131, 17, 1, "float32"), (200, 20, 3, "float64"), (150, 17, 1, "float16"), (1024, 100, 1, "float32")],
)
def test_non_finite_value_affects_only_its_band(row_count, width, dilation, dtype):
    a = make_random_array(2, row_count, 2 * width + 1, dtype=dtype)
    b = make_random_array(2, row_count, 64, dtype=dtype, seed=1)
    b[0, 60, :4] = np.inf, -np.inf, np.nan, np.inf
    b[0, 66, 3], b[1, -1, 0], b[1, 0, 1] = np.inf, np.inf, np.nan
    a[0, 60, width], a[0, 60 + dilation, width - 1], a[1, 70, 3] = np.inf, 0, np.nan
    builder = wb.GraphBuilder()
    tensors = builder.input("a", a.shape, dtype), builder.input("b", b.shape, dtype)
    graph = builder.build(builder.gbmm(*tensors, dilation=dilation))
    padded = np.pad(b.astype("float64"), [(0, 0), (width * dilation,) * 2, (0, 0)])
    output = sum(a[..., j, None] * padded[:, j * dilation :][:, :row_count] for j in range(2 * width + 1))
    assert_output_equals(graph, {"a": a, "b": b}, output.astype(dtype))


def test_non_finite_sample_affects_only_its_filter_windows():
    x, w = make_random_array(2, 400), make_random_array(40)
    x[0, [100, 110, 300]], x[1, -1] = (np.inf, -np.inf, np.nan), np.inf
    graph = build_formula("y[n, i < 361] = sum[k](x[n, i + k] * w[k])", {"x": x, "w": w})
    assert_output_equals(graph, {"x": x, "w": w}, sum(x[:, k : k + 361] * w[k] for k in range(40)))


@pytest.mark.parametrize(("a_axes", "b_axes"), [("i", "ik"), ("ik", "i"), ("ik", "ir"), ("ik", "ikr")])
def test_an_infinite_factor_is_not_moved_out_of_a_sum(a_axes, b_axes):
    generator = np.random.default_rng(0)
    a, b = (
        generator.choice(VALUES, [500, *[2] * (len(axes) - 1)]).astype("float32") for axes in (a_axes, b_axes)
    )
    reduce_axes = sorted(set(a_axes + b_axes) - {"i"})
    text = f"y[i] = sum[{', '.join(reduce_axes)}](A[{', '.join(a_axes)}] * B[{', '.join(b_axes)}])"
    terms = np.einsum(f"{a_axes},{b_axes}->i{''.join(reduce_axes)}", a, b)
    inputs = {"A": a, "B": b}
    assert_output_equals(build_formula(text, inputs), inputs, terms.reshape(500, -1).sum(1))


def test_mutate_keeps_products_of_padding_and_non_finite_input_weights():
    inputs = {"x": make_random_array(1, 4, 5, 5), "w": make_random_array(3, 4, 3, 3, seed=1)}
    inputs["w"][0, 0, 0, 0] = np.inf
    builder = wb.GraphBuilder()
    x, w = (builder.input(name, array.shape) for name, array in inputs.items())
    graph = builder.build(builder.conv(x, w, pads=1))
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(inputs["x"][0], [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2)
    )
    output = (windows * inputs["w"][:, :, None, None]).sum((1, 4, 5))[None]
    _, *candidates = wb.mutate(graph, rules=[3, 2, 2, 5, 8, 8, 6, 90])
    assert candidates
    for candidate in candidates:
        assert_output_equals(candidate.graph, inputs, output)
