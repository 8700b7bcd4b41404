"""`verify` on tensors too large to compute fully, and on results that depend on rounding."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.support.oracle import assert_outputs_close, make_random_array
from tests.support.random_graphs import RandomGraphGenerator
from workbench.comparison.verification import sampling
from workbench.expr import evaluate
from workbench.graph.nodes import make_node
from workbench.rewrite import cleanup
from workbench.rewrite.engine import Change, rewrite


def make_random_case(seed):
    generator = RandomGraphGenerator(seed)
    for _ in range(6):
        generator.add_operator()
    graph = generator.builder.build(*generator.tensors[-2:])
    return graph, wb.sample_inputs(graph, seed=seed)


@settings(max_examples=60)
@given(st.integers(0, 2**32), st.sampled_from([1, 5, 40]))
def test_sampled_elements_equal_those_of_the_full_output(seed, count):
    graph, inputs = make_random_case(seed)
    program, positions = wb.compile(graph, "reference"), sampling.sample_output_positions(graph, count, seed)
    full_outputs, sampled_outputs = (
        program(inputs),
        program.probe(inputs, sampling.propagate_demand(graph, positions)[0]),
    )
    for tensor, offsets in positions.items():
        expected = full_outputs[tensor.name]
        np.testing.assert_allclose(
            sampled_outputs[tensor.name].take(offsets),
            expected.take(offsets),
            atol=1e-5 * np.abs(expected).max(),
        )


@settings(max_examples=25)
@given(st.integers(0, 2**32))
def test_chunked_evaluation_equals_unchunked(seed):
    graph, inputs = make_random_case(seed)
    expected = wb.run(graph, inputs, "reference")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluate, "_MAX_TEMPORARY_ELEMENTS", 300)
        patch.setattr(evaluate, "_MAX_BLOCK_PRODUCTS", 3000)
        assert_outputs_close(wb.run(graph, inputs, "reference"), expected)


def test_reduction_longer_than_a_chunk(monkeypatch):
    monkeypatch.setattr(evaluate, "_MAX_TEMPORARY_ELEMENTS", 7)
    b, x = wb.GraphBuilder(), np.arange(100, dtype="float32")
    graph = b.build(y=b.reduce_sum_square(input_tensor := b.input("x", [100])), z=b.reduce_max(input_tensor))
    assert [array.item() for array in wb.run(graph, {"x": x}, "reference").values()] == [328350, 99]


def build_band_graph(dilation=4, edit=lambda b, k: k):
    b = wb.GraphBuilder()
    q, k = (b.input(name, (2, 20000, 16)) for name in "qk")
    return b.build(y=b.relu(b.g2bmm(b.identity(q), edit(b, k), width=1000, dilation=dilation)))


def test_a_huge_output_is_sampled_in_little_memory():
    tracemalloc.start()
    try:
        verification = wb.verify(build_band_graph(), build_band_graph())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert verification.ok and peak < build_band_graph().outputs[0].nbytes / 4
    assert "of 80,040,000 elements was compared" in repr(verification)


def test_sampling_locates_an_error_at_the_end_of_an_axis():
    row_mask = np.arange(20000).reshape(-1, 1) < 19999
    verification = wb.verify(build_band_graph(), build_band_graph(edit=lambda b, k: b.mul(k, row_mask)))
    n, i, j = verification.mismatch.index
    inputs = wb.sample_inputs(build_band_graph())
    assert i + 4 * (j - 1000) == 19999 and verification.mismatch.actual == 0
    assert verification.mismatch.expected == pytest.approx(
        inputs["q"][n, i] @ inputs["k"][n, 19999], rel=1e-4
    )


def test_sampling_locates_the_incorrect_step():
    def drop_relu(node, _):
        if node.op == "Relu":
            return Change(
                "Replace Relu with Abs, incorrectly.",
                [node],
                [make_node("Abs", node.name, node.inputs, {}, node.outputs)],
            )
        return None

    verification = wb.verify(rewrite(build_band_graph(), cleanup.RULES, [drop_relu]))
    assert not verification.ok and (verification.step_number, verification.step.rule) == (2, "drop_relu")


def build_matmul_graph(epilogue):
    b = wb.GraphBuilder()
    return b.build(y=epilogue(b, b.mul(b.matmul(b.input("x", (400, 30)), make_random_array(30, 200)), 237.7)))


EPILOGUES = {
    "Floor": lambda b, t: b.floor(t),
    "Cast": lambda b, t: b.cast(t, to="int32"),
    "QuantizeLinear": lambda b, t: b.quantize_linear(t, np.float32(0.3), np.int16(0)),
    "Floor, then a sum": lambda b, t: b.matmul(b.floor(t), make_random_array(200, 9)),
    "cancellation": lambda b, t: b.reduce_sum(b.sub(t, b.reduce_mean(t, 1)), 1),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_rounding_error_is_not_a_mismatch(name):
    graph = build_matmul_graph(EPILOGUES[name])
    result = wb.optimize(graph, budget=0)
    assert not wb.verify(result, tolerance=1e-6).ok
    for other in (result.graph, wb.compile(result.graph)):
        verification = wb.verify(graph, other)
        assert verification.ok and (
            "Rounding error explains" in repr(verification) or verification.error < 1e-4
        )


@pytest.mark.parametrize(
    ("name", "wrong_epilogue"),
    [
        ("Floor", lambda b, t: b.round(t)),
        ("Floor", lambda b, t: b.floor(b.add(t, 0.2))),
        ("Floor", lambda b, t: b.add(b.floor(t), np.arange(80000).reshape(400, 200) == 777)),
        ("Cast", lambda b, t: b.cast(b.floor(t), to="int32")),
        ("QuantizeLinear", lambda b, t: b.quantize_linear(t, np.float32(0.3002), np.int16(0))),
        ("cancellation", lambda b, t: b.reduce_sum(b.sub(t, b.mul(b.reduce_mean(t, 1), 0.999)), 1)),
    ],
)
def test_wrong_result_is_not_attributed_to_rounding(name, wrong_epilogue):
    assert not wb.verify(build_matmul_graph(EPILOGUES[name]), build_matmul_graph(wrong_epilogue)).ok


def test_exact_ties_are_not_attributed_to_rounding():
    def build_comparison(op):
        b = wb.GraphBuilder()
        return b.build(y=b.op(op, b.mul(b.cast(b.input("x", [99], "int32"), to="float32"), 0.5), 1))

    assert not wb.verify(build_comparison("Less"), build_comparison("LessOrEqual")).ok
