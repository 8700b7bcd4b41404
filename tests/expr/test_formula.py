"""User-defined formulas, compared with the same computation in NumPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import workbench as wb
from tests.support.oracle import assert_outputs_close, list_ops, make_random_array, run_onnxruntime

A, B, V, N = (
    make_random_array(7, 19),
    make_random_array(19, 21),
    make_random_array(23),
    make_random_array(23, dtype="int32"),
)
SHIFTED = np.concatenate([V[:1] * 0, V[:-1]])
INT8_EXTREMES, DIVISORS = (
    np.array([-128, -127, -1, 0, 6, 127], "int8"),
    np.array([3, -3, 1, 127, -128], "int8"),
)
CASES = [
    ("y[i, j] = max[k](A[i, k] + B[k, j])", {"A": A, "B": B}, {}, (A[:, :, None] + B).max(1)),
    (
        "y[i, j] = sqrt(sum[k]((A[i, k] - B[k, j]) ** 2))",
        {"A": A, "B": B},
        {},
        np.linalg.norm(A[..., None] - B, axis=1),
    ),
    ("y = sum[i](v[i] * v[i])", {"v": V}, {}, V @ V),
    ("y[i] = min[k < 4](v[i + k])", {"v": V}, {}, sliding_window_view(V, 4).min(1)),
    ("y[i] = v[2 * i + 1]", {"v": V}, {}, V[1::2]),
    ("y[i:23] = sum[k:3](v[i + k - 1])", {"v": V}, {"fill": 0}, np.convolve(V, np.ones(3, "f"), "same")),
    ("y[i] = v[i - 1]", {"v": V}, {"fill": 0, "extents": {"i": 23}}, SHIFTED),
    ("y[i < 23] = v[i - 1] if i > 0 else 0", {"v": V}, {}, SHIFTED),
    ("y[i] = v[i] if i == 0 else v[i] - v[i - 1]", {"v": V}, {}, V - SHIFTED),
    ("y[i < n] = sum[k](v[k] if k <= i else 0)", {"v": V}, {"n": 23}, np.cumsum(V)),
    (
        "y[i] = v[i] if i % 3 == 1 else -v[22 - i]",
        {"v": V},
        {},
        np.where(np.arange(23) % 3 == 1, V, -V[::-1]),
    ),
    ("y[i, j] = A[i, j] if j <= i else -inf", {"A": A}, {}, np.where(np.tri(7, 19) > 0, A, -np.inf)),
    (
        "y[i] = v[i] if v[i] > 0 and i != 4 else s * i",
        {"v": V},
        {"s": 0.5},
        np.where((V > 0) & (np.arange(23) != 4), V, np.arange(23, dtype="f") / 2),
    ),
    ("y[i] = v[n[i]]", {"v": V, "n": N}, {}, V[N]),
    ("y[i] = n[i] // 4 + n[i] % 4", {"n": N}, {}, N // 4 + N % 4),
    ("y[i, j] = n[i] // d[j]", {"n": INT8_EXTREMES, "d": DIVISORS}, {}, INT8_EXTREMES[:, None] // DIVISORS),
    ("y[i] = n[i] / 4", {"n": N}, {}, N.astype("f") / 4),
    ("y[j < 10] = sum[i](n[i] == j)", {"n": N}, {}, np.bincount(N[N >= 0], minlength=10)),
    ("m[i] = mean[k](A[i, k])\r\n\r\n  y[i, j] = A[i, j] - m[i]", {"A": A}, {}, A - A.mean(1, keepdims=True)),
    ("y[i] = sum[j](max[k](A[i, j] * B[j, k]))", {"A": A, "B": B}, {}, (A[:, :, None] * B).max(2).sum(1)),
    ("y[j < 3, i < 4] = float32(i * j)", {}, {}, np.outer(range(3), range(4)).astype("f")),
    ("y[i] = v[i + 1] - v[i]", {"v": V}, {}, np.diff(V)),
    ("y[i] = mean[k < 3](v[i + k - 1])", {"v": V}, {"fill": 0}, np.convolve(V, np.ones(3, "f"), "same") / 3),
    ("y[i < 23] = 0 if i < 1 or i > 21 else v[i - 1] + v[i + 1]", {"v": V}, {}, np.pad(V[:-2] + V[2:], 1)),
    ("y[i] = v[i] * 10**-3 * 2**-i", {"v": V}, {}, V / 1000 / 2 ** np.arange(23, dtype="f")),
    (
        "y[i] = d[i] * (1 / 3) + sqrt(2) * i",
        {"d": V.astype("d")},
        {},
        V.astype("d") / 3 + 2**0.5 * np.arange(23),
    ),
    ("y = mean[i](u[i])", {"u": np.full(4, 200, "uint8")}, {}, np.float32(200)),
    ("y[π] = 名[π] * 2", {"名": V}, {}, V * 2),
]


def build_graph(text, operands, **options):
    b = wb.GraphBuilder()
    tensors = {name: b.input(name, array.shape, array.dtype) for name, array in operands.items()}
    return b.build(y=b.formula(text, **tensors, **options))


@pytest.mark.parametrize(("text", "operands", "options", "value"), CASES, ids=[case[0] for case in CASES])
def test_formula_runs_and_round_trips_through_onnx(text, operands, options, value):
    graph, expected = build_graph(text, operands, **options), {"y": np.asarray(value)}
    assert_outputs_close(wb.run(graph, operands, "reference"), expected)
    assert_outputs_close(wb.run(graph, operands), expected)
    assert_outputs_close(run_onnxruntime(saved := wb.to_onnx(graph), operands), expected)
    loaded = wb.load(saved)
    assert list_ops(loaded) == ["Formula"] and loaded.nodes[0].formula == graph.nodes[0].formula


def test_printed_formula_includes_extents():
    definition = build_graph(*CASES[0][:2]).nodes[0].definition
    assert repr(definition) == "y[i, j] = max[k < 19](A[i, k] + B[k, j])"
    assert r"\max_{k < 19}" in definition.stages[0].latex


def test_max_plus_product_uses_contraction_kernel():
    assert [kernel.kind for kernel in wb.compile(build_graph(*CASES[0][:2])).kernels] == ["contraction"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y[i < 2] = __import__('os').getcwd()", "may contain only reads"),
        ("y[i < 3] = open(i)", "no function 'open'"),
        ("y[i] = v[i", "Cannot parse"),
        ("", "empty"),
        ("v[i] + 1", "not of the form"),
        ("y[i] = w[i] + v[i]", "'w' is not defined"),
        ("y[i] = v[i] + k", "'k' is not defined"),
        ("y[i, j] = v[i]", "infer the extent of 'j'"),
        ("y[i] = v[i] + A[i, 0]", "23 in v and 7 in A"),
        ("y[i] = A[i]", "expected 2 indices, got 1"),
        ("y[i < 30] = v[i]", "reads positions 0 to 29"),
        ("y[i] = v[i] + v[i / 2]", "must be an integer"),
        ("y[i] = sum[i](v[i])", "used twice"),
        ("y = summ[k](v[k])", "Did you mean 'sum'"),
        ("v[i] = v[i]", "already a tensor"),
        ("y[i] = " + "-" * 200 + "v[i]", "nests more than"),
    ],
)
def test_invalid_formula_raises(text, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        build_graph(text, {"v": V, "A": A})
