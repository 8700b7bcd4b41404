"""The differences that `verify`, `diff` and `apply` must find, and the correct rewrites that they must pass."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.support import mutation
from tests.support.oracle import make_random_array
from workbench.comparison.arrays import compare_arrays
from workbench.widgets import explore

WEIGHTS, TABLE = make_random_array(24, 24) / 5, make_random_array(5000, 4)


def build_graph(function, shape=(40, 24), dtype="float32"):
    b = wb.GraphBuilder()
    return b.build(y=function(b, b.input("x", shape, dtype)))


def scale_elements(array, index, factor):
    scaled = array.copy()
    scaled[index] *= factor
    return scaled


@settings(max_examples=30)
@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=3), st.data(), st.sampled_from(["float16", "float32"])
)
def test_error_in_a_small_channel_is_found_on_any_axis(shape, data, dtype):
    axis = data.draw(st.integers(0, len(shape) - 1))
    gains, index = np.full(shape[axis], 500.0), data.draw(st.integers(0, shape[axis] - 1))
    gains[index] = 0.02
    gains = gains.reshape(-1, *[1] * (len(shape) - 1 - axis))
    first = build_graph(lambda b, x: b.mul(b.sigmoid(x), gains), shape, dtype)
    factors = scale_elements(np.ones_like(gains), index, 0.95)
    second = build_graph(lambda b, x: b.mul(b.mul(b.sigmoid(x), gains), factors), shape, dtype)
    assert wb.verify(first, second).mismatch.index[axis] == index
    assert not wb.diff(first, second).ok


DIFFERENT = {
    "far bound": (
        lambda b, x: b.clip(b.matmul(x, WEIGHTS), 0, 5000),
        lambda b, x: b.relu(b.matmul(x, WEIGHTS)),
    ),
    "bound after small weights": (
        lambda b, x: b.relu(b.matmul(x, WEIGHTS / 1000)),
        lambda b, x: b.clip(b.matmul(x, WEIGHTS / 1000), 0, 6),
    ),
    "bound on a mean": (lambda b, x: b.min(b.reduce_mean(x), 300.0), lambda b, x: b.reduce_mean(x)),
    "far branch": (lambda b, x: b.where(b.greater(b.sub(x, 900.0), 0.0), 1.0, x), lambda b, x: b.identity(x)),
    "dead zone": (lambda b, x: b.where(b.less(b.abs(x), 1e-7), 0.0, x), lambda b, x: b.identity(x)),
    "tie with a constant": (lambda b, x: b.less(x, 2.25), lambda b, x: b.less_or_equal(x, 2.25)),
    "tie in rounding": (lambda b, x: b.round(x), lambda b, x: b.floor(b.add(x, 0.5))),
    "missing epsilon": (
        lambda b, x: b.div(x, b.sqrt(b.add(b.reduce_mean(b.mul(x, x)), 1e-6))),
        lambda b, x: b.div(x, b.sqrt(b.reduce_mean(b.mul(x, x)))),
    ),
    "attribute with a small effect": (
        lambda b, x: b.add(b.mul(b.gelu(x), 0.05), b.add(b.sigmoid(x), 1.0)),
        lambda b, x: b.add(b.mul(b.gelu(x, approximate="tanh"), 0.05), b.add(b.sigmoid(x), 1.0)),
    ),
    "scalar sign": (lambda b, x: b.abs(x), lambda b, x: b.identity(x), ()),
    "one integer": (lambda b, x: b.equal(x, 50256), lambda b, x: b.less(x, x), (3,), "int64"),
    "int64 through int32": (
        lambda b, x: b.identity(x),
        lambda b, x: b.cast(b.cast(x, to="int32"), to="int64"),
        (2,),
        "int64",
    ),
    "int32 through float32": (
        lambda b, x: b.identity(x),
        lambda b, x: b.cast(b.cast(x, to="float32"), to="int32"),
        (50,),
        "int32",
    ),
    "one table row": (
        lambda b, x: b.gather(TABLE, b.add(x, 0)),
        lambda b, x: b.identity(b.gather(scale_elements(TABLE, (1, 2), 0.9), x)),
        (2,),
        "int64",
    ),
    "one far table row": (
        lambda b, x: b.gather(TABLE, x),
        lambda b, x: b.identity(b.gather(scale_elements(TABLE, (4321, 2), 0.9), x)),
        (2,),
        "int64",
    ),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_generated_inputs_reach_the_difference(name):
    first, second = (build_graph(function, *DIFFERENT[name][2:]) for function in DIFFERENT[name][:2])
    verification = wb.verify(first, second)
    assert verification.mismatch and not wb.diff(first, second).ok
    expected, actual = (wb.run(g, verification.inputs, "onnxruntime")["y"] for g in (first, second))
    assert not np.array_equal(expected, actual)


EQUIVALENT = {
    "redundant Clip": (lambda b, x: b.clip(b.sigmoid(x), 0, 6), lambda b, x: b.sigmoid(x)),
    "shifted Softmax": (lambda b, x: b.softmax(x), lambda b, x: b.softmax(b.sub(x, b.reduce_max(x, 1)))),
    "Tanh by Sigmoid": (
        lambda b, x: b.tanh(x),
        lambda b, x: b.sub(b.mul(b.sigmoid(b.mul(x, 2.0)), 2.0), 1.0),
        (3000,),
    ),
    "moved scale": (
        lambda b, x: b.matmul(b.relu(b.matmul(x, WEIGHTS)), WEIGHTS),
        lambda b, x: b.matmul(b.relu(b.matmul(x, WEIGHTS * 3)), WEIGHTS / 3),
    ),
    "another mask value": tuple(
        lambda b, x, v=v: b.softmax(b.where(np.eye(40, 24, dtype=bool), v, x)) for v in (-1e9, -1e30)
    ),
    "unread rows": (
        lambda b, x: b.add(x, b.gather(TABLE, np.arange(8))),
        lambda b, x: b.add(x, b.gather(scale_elements(TABLE, 99, 2), np.arange(8))),
        (8, 4),
    ),
    "divided threshold": (lambda b, x: b.greater(b.mul(x, 0.1), 0.3), lambda b, x: b.greater(x, 3.0)),
}


@pytest.mark.parametrize("name", EQUIVALENT)
def test_equivalent_graphs_pass(name):
    first, second = (build_graph(function, *EQUIVALENT[name][2:]) for function in EQUIVALENT[name][:2])
    assert wb.verify(first, second).ok and wb.verify(second, first).ok and wb.diff(first, second).ok


@pytest.mark.parametrize("backend", ["cpu", "onnxruntime"])
@pytest.mark.parametrize("op", ["Gelu", "Sigmoid", "Softplus", "Elu", "Softmax", "Erf"])
def test_small_results_of_approximated_functions_pass(op, backend):
    graph = build_graph(lambda b, x: b.op(op, b.add(x, np.linspace(-20, 3, 24))))
    assert wb.verify(graph, graph, backend=backend).ok


@pytest.mark.parametrize("backend", ["cpu", "onnxruntime"])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_wide_integers_pass_on_every_backend(backend, dtype):
    b = wb.GraphBuilder()
    x = b.input("x", (6, 6), dtype)
    graph = b.build(
        b.matmul(x, x), b.reduce_sum(x), b.pow(x, 2), b.div(x, -1), b.sin(b.cast(x, to="float32"))
    )
    assert wb.verify(graph, graph, backend=backend).ok


def test_single_differing_constant_is_compared_directly():
    def build_network(weights, bias=0.0):
        return build_graph(lambda b, x: b.add(b.tanh(b.mul(b.matmul(x, weights), bias)), b.sigmoid(x)))

    changed = scale_elements(WEIGHTS, (3, 5), 1.3)
    verification = wb.verify(build_network(WEIGHTS, 3e-5), build_network(changed, 3e-5))
    assert not verification.ok and "[3, 5]" in repr(verification)
    masked_graphs = build_network(WEIGHTS), build_network(changed)
    assert wb.verify(*masked_graphs).constant.index == (3, 5) and "inconclusive" in repr(
        wb.verify(*masked_graphs)
    )
    assert wb.diff(*masked_graphs).ok is False and wb.verify(*masked_graphs, tolerance=1e-4).ok


def test_all_nan_outputs_are_inconclusive_everywhere():
    graph = build_graph(lambda b, x: b.identity(b.identity(b.sqrt(b.sub(b.sigmoid(x), 2.0)))))
    verification, difference = wb.verify(graph, graph), wb.diff(graph, graph)
    assert not verification.ok and verification.mismatch is None and difference.ok is False
    view = explore(wb.apply(graph, "remove_no_op", check=False))
    for text in (repr(verification), verification._repr_html_(), difference.verdict, view.summary.value):
        assert "inconclusive" in text and "Pass inputs=" in text
    with pytest.raises(wb.WorkbenchError, match=r"inconclusive.*check=False"):
        wb.apply(graph, "remove_no_op")


def test_explicit_inputs_and_empty_outputs_can_be_inconclusive():
    graph = build_graph(lambda b, x: b.sqrt(x), (3,))
    assert wb.verify(graph, graph).ok
    assert "of 'y' was NaN" in wb.verify(graph, graph, {"x": np.full(3, -1, "float32")}).inconclusive
    empty = [build_graph(lambda b, x, op=op: b.op(op, x), (0, 3)) for op in ("Relu", "Neg")]
    assert "no output element" in wb.verify(*empty).inconclusive


def test_outputs_pair_by_name_first():
    def build_outputs(**ops):
        b = wb.GraphBuilder()
        x = b.input("x", (4,))
        return b.build(**{name: b.op(op, x) for name, op in ops.items()})

    first = build_outputs(p="Sin", q="Cos")
    for check in (wb.verify, wb.diff):
        assert check(first, build_outputs(q="Cos", r="Sin")).ok
        assert not check(first, build_outputs(q="Sin", r="Cos")).ok


def build_quantized_chain(gain):
    def quantize_repeatedly(b, x):
        for layer in range(12):
            x = b.matmul(b.round(b.mul(x, 317.3)), WEIGHTS / 317.3)
            x = b.mul(b.layer_normalization(x, np.ones(24)), gain if layer == 5 else 1.1)
        return x

    return build_graph(quantize_repeatedly, (1, 24))


def test_most_of_a_tensor_is_not_attributed_to_rounding():
    first, second = build_quantized_chain(1.1), build_quantized_chain(1.101)
    assert wb.verify(first, second, wb.sample_inputs(first)).mismatch
    assert wb.verify(first, wb.compile(first)).ok
    noisy = build_graph(lambda b, x: b.sub(b.add(x, 10000.1), 10000.1))
    assert wb.verify(noisy, build_graph(lambda b, x: b.mul(x, 1.02))).mismatch


def test_apply_rejects_a_rule_that_is_wrong_only_on_large_values():
    @wb.rule
    def drop_upper_bound(node, b):
        return b.relu(node.inputs[0]) if node.op == "Clip" else None

    graph = build_graph(lambda b, x: b.clip(b.matmul(x, WEIGHTS), 0, 4000))
    with pytest.raises(wb.WrongRuleError) as caught:
        wb.apply(graph, drop_upper_bound)
    assert caught.value.step_number == 1 and caught.value.counterexample.mismatch.expected == 4000
    assert not all(wb.verify_steps(caught.value.result))


def test_diff_accepts_a_mask_saturated_to_float16():
    def build_attention(dtype, fill):
        mask = np.eye(40, 24, dtype=bool)
        return build_graph(lambda b, x: b.softmax(b.where(mask, fill, x)), dtype=dtype)

    difference = wb.diff(build_attention("float32", -1e9), build_attention("float16", -1e4))
    assert difference.ok and difference.parting is None


def test_extreme_values_raise_no_numpy_warning():
    values = np.array([65504, -65504, 600, np.inf, np.nan, 0], "float16")
    with warnings.catch_warnings(action="error"):
        assert not compare_arrays("y", values, values[::-1].copy(), granularity="element").ok


def test_injected_errors_are_detected_and_rewrites_pass():
    graphs = {
        "block": wb.examples.residual_block(8, 8),
        "transformer": wb.examples.transformer(length=4, width=8, heads=2, layers=1),
    }
    counts = mutation.run_mutants(graphs, seed=0, indices=range(25))
    assert [counts[kind, "mismatch"] + counts[kind, "inconclusive"] for kind in mutation.MUTATORS] == [5] * 5
    assert list(mutation.run_rewrites({"block": graphs["block"]})) == ["passed"]
