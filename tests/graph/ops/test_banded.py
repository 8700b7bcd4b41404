"""G2BMM and GBMM, against loops over the band in NumPy."""

import numpy as np
import onnx
import onnx.inliner
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.support.oracle import assert_outputs_close, list_ops, make_random_array, run_onnxruntime


def gather_band_rows(x, width, dilation):
    """Yield, for each column of the band, the rows of `x` that it reads. Out-of-range rows are 0."""
    rows = np.arange(x.shape[-2])
    for j in range(-width, width + 1):
        sources = rows + dilation * j
        yield np.where(((sources >= 0) & (sources < len(rows)))[:, None], x[..., sources % len(rows), :], 0)


def build_banded_attention(batch, rows, features, width, dilation, dtype="float32"):
    b = wb.GraphBuilder()
    q, k = (b.input(name, (*batch, rows, features), dtype) for name in "qk")
    p = b.input("p", (*batch, rows, 2 * width + 1), dtype)
    return b.build(
        scores=b.g2bmm(q, k, width=width, dilation=dilation), mixed=b.gbmm(p, k, dilation=dilation)
    )


@settings(max_examples=settings().max_examples * 2 // 5)
@given(
    st.sampled_from([(1,), (2,), (2, 3)]),
    st.integers(1, 70),
    st.sampled_from([1, 3, 16]),
    st.sampled_from([0, 1, 3, 8, 20, 70]),
    st.sampled_from([1, 2, 3, 4, 9, 1000]),
    st.sampled_from(["float32", "float32", "float16", "uint32"]),
)
@example((2,), 601, 16, 100, 4, "float32")  # these two are saved as loops, with and without padding
@example((1, 2), 400, 16, 200, 1, "uint32")
def test_g2bmm_and_gbmm_run_save_and_load(batch, rows, features, width, dilation, dtype):
    graph = build_banded_attention(batch, rows, features, width, dilation, dtype)
    inputs = {
        x.name: make_random_array(*x.shape, dtype=dtype, seed=seed) for seed, x in enumerate(graph.inputs)
    }
    q, k, p = (array.astype("float64") for array in inputs.values())
    band_rows = list(gather_band_rows(k, width, dilation))
    expected = {
        "scores": np.stack([(q * rows).sum(-1) for rows in band_rows], -1).astype(dtype),
        "mixed": sum(p[..., j, None] * rows for j, rows in enumerate(band_rows)).astype(dtype),
    }
    assert_outputs_close(wb.run(graph, inputs, "reference"), expected)
    assert_outputs_close(wb.run(graph, inputs), expected)
    onnx.checker.check_model(saved := wb.to_onnx(graph), full_check=True)
    assert_outputs_close(run_onnxruntime(saved, inputs), expected)
    assert_outputs_close(wb.run(graph, inputs, "onnxruntime"), expected)
    loaded = wb.load(saved)
    assert list_ops(loaded) == ["G2BMM", "GBMM"]
    assert [dict(node.attrs) for node in loaded.nodes] == [{"width": width, "dilation": dilation}] * 2


@pytest.mark.parametrize(
    ("rows", "width", "features"), [(2000, 200, 64), (10_001, 1000, 64), (10_000, 32, 512)]
)
def test_no_saved_temporary_is_far_larger_than_the_operands(rows, width, features):
    graph = build_banded_attention((2,), rows, features, width, 4)
    model = onnx.shape_inference.infer_shapes(onnx.inliner.inline_local_functions(wb.to_onnx(graph)))
    sizes = [
        np.prod([dimension.dim_value for dimension in value.type.tensor_type.shape.dim])
        for value in model.graph.value_info
    ]
    max_input_size = max(tensor.size for tensor in graph.inputs)
    assert min(sizes) > 0 and max(sizes) < 2.1 * max_input_size and wb.to_onnx(graph).ByteSize() < 10_000


def test_dilation_defaults_to_one_and_gbmm_infers_width():
    b = wb.GraphBuilder()
    x = b.input("x", (1, 6, 2))
    graph = b.build(b.gbmm(b.g2bmm(x, x, width=2), x))
    assert [dict(node.attrs) for node in graph.nodes] == [{"width": 2, "dilation": 1}] * 2


@pytest.mark.parametrize(
    ("op", "a", "b", "attrs", "message"),
    [
        ("G2BMM", (1, 6, 2), (1, 6, 2), {}, "'width' is missing"),
        ("G2BMM", (6, 2), (6, 2), {"width": 1}, "batch"),
        ("G2BMM", (1, 6, 2), (1, 5, 2), {"width": 1}, "differ only in their columns"),
        ("G2BMM", (1, 6, 2), (1, 6, 3), {"width": 1}, "rows of equal length"),
        ("G2BMM", (1, 6, 2), (1, 6, 2), {"width": -1}, "width must be an integer"),
        ("G2BMM", (1, 6, 2), (1, 6, 2), {"width": 1.5}, "width must be an integer"),
        ("G2BMM", (1, 6, 2), (1, 6, 2), {"w": 1}, "only width and dilation"),
        ("GBMM", (1, 6, 3), (1, 6, 2), {"dilation": 0}, "dilation must be an integer"),
        ("GBMM", (1, 6, 4), (1, 6, 2), {}, "columns, got 4"),
        ("GBMM", (1, 6, 3), (1, 6, 2), {"width": 2}, "must have 2·width"),
    ],
)
def test_invalid_band_reports_its_cause(op, a, b, attrs, message):
    builder = wb.GraphBuilder()
    with pytest.raises(wb.WorkbenchError, match=message):
        builder.op(op, builder.input("a", a), builder.input("b", b), **attrs)
