"""User-defined rules: their effect on a graph, counterexamples for incorrect ones, and manual application."""

from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from workbench.draw.core.markup import make_key
from workbench.widgets import GraphView, explore


@wb.rule("Neg")
def double_negation(node, b):
    """-(-x) is x."""
    if inner := b.producer(node.inputs[0], "Neg"):
        return inner.inputs[0]
    return None


@wb.rule("Add")
def factor(node, b):
    """x·A + x·B = x·(A + B)."""
    left, right = (b.producer(tensor, "MatMul") for tensor in node.inputs)
    if left and right and left.inputs[0] is right.inputs[0]:
        return b.matmul(left.inputs[0], left.inputs[1].value + right.inputs[1].value)
    return None


@wb.rule("Relu")
def relu_of_a_sum(node, b):
    if inner := b.producer(node.inputs[0], "Add"):
        return b.add(*map(b.relu, inner.inputs))
    return None


def build_model():
    b, random = wb.GraphBuilder("model"), np.random.default_rng(0)
    x = b.neg(b.neg(b.input("x", (16, 24))), name="back")
    y = b.add(*(b.matmul(x, random.normal(size=(24, 32))) for _ in range(2)), name="sum")
    return b.build(y=b.relu(b.add(y, b.input("z", (16, 32))), name="last"))


def ops(graph):
    return [node.op for node in graph.nodes]


def test_rules_run_in_the_engine_and_agree_with_onnxruntime():
    graph = build_model()
    result = wb.apply(graph, double_negation, factor)
    assert ops(result.graph) == ["MatMul", "Add", "Relu"]
    assert (result.steps[0].rule, result.steps[0].reason) == ("double_negation", "-(-x) is x.")
    inputs = wb.sample_inputs(graph)
    expected, actual = (wb.run(version, inputs, "onnxruntime")["y"] for version in (graph, result.graph))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert "sum" in result.graph.tensors
    view = explore(result)
    view.show_step(2)
    assert "factor" in view.summary.value
    assert "✓" in view.summary.value


def test_shared_nodes_remain_and_outputs_keep_their_names():
    b = wb.GraphBuilder()
    once = b.neg(b.input("x", (3,)), name="once")
    graph = wb.apply(b.build(once, y=b.neg(once)), double_negation).graph
    assert sorted(ops(graph)) == ["Identity", "Neg"]
    assert [tensor.name for tensor in graph.outputs] == ["once", "y"]


def test_wrong_rule_raises_at_its_step_with_a_one_element_counterexample():
    with pytest.raises(wb.WrongRuleError, match="relu_of_a_sum is wrong at step 2, Relu 'last'") as raised:
        wb.apply(build_model(), double_negation, relu_of_a_sum)
    example = raised.value.counterexample
    first, second = (array.item() for array in example.inputs.values())
    assert ops(example.result.original) == ["Add", "Relu"]
    assert example.expected.item() == max(first + second, 0)
    assert example.actual.item() == max(first, 0) + max(second, 0) != example.expected.item()
    view = explore(raised.value.result)
    assert view.step == 2
    assert "A small counterexample" in view.details.content


def test_counterexample_keeps_the_sizes_and_nodes_that_the_mismatch_needs():
    @wb.rule("Transpose")
    def transpose_without_swap(node, b):
        if matmul := b.producer(node.inputs[0], "MatMul"):
            return b.matmul(*(b.transpose(tensor) for tensor in matmul.inputs))
        return None

    b = wb.GraphBuilder()
    matmul = b.matmul(b.tanh(b.input("x", (40, 40))), np.random.default_rng(0).normal(size=(40, 40)))
    with pytest.raises(wb.WrongRuleError) as raised:
        wb.apply(b.build(b.transpose(matmul), b.relu(matmul)), transpose_without_swap)
    example = raised.value.counterexample
    (x,), (weights,) = example.inputs.values(), example.result.original.constants
    assert x.shape == (2, 2)  # 1×1 matrices commute
    np.testing.assert_allclose(example.actual, x.T @ weights.value.T, atol=1e-6)


def test_a_counterexample_shrinks_through_a_reshape():
    @wb.rule("Reshape")
    def skip_the_transpose(node, b):
        transpose = b.producer(node.inputs[0], "Transpose")
        return transpose and b.reshape(transpose.inputs[0], node.outputs[0].shape)

    b = wb.GraphBuilder()
    graph = b.build(b.reshape(b.transpose(b.input("x", (12, 50, 32)), (1, 0, 2)), (50, 384)))
    with pytest.raises(wb.WrongRuleError) as raised:
        wb.apply(graph, skip_the_transpose)
    assert raised.value.counterexample.inputs["x"].size <= 8


def test_graph_saves_after_a_rule_adds_an_operator_of_a_newer_opset():
    @wb.rule("Mul")
    def as_gelu(node, b):
        erf = b.producer(node.inputs[1], "Erf")
        return erf and b.sub(b.mul(b.gelu(b.mul(node.inputs[0], 2**0.5)), 2**0.5), node.inputs[0])

    b = wb.GraphBuilder()
    graph = replace(b.build(b.mul(x := b.input("x", (9,)), b.erf(x))), opset=18)
    assert wb.verify(graph, wb.load(wb.to_onnx(wb.apply(graph, as_gelu).graph)), backend="onnxruntime").ok


def test_mismatch_that_needs_large_or_explicit_inputs_is_detected():
    @wb.rule("Clip")
    def drop_clip(node, b):
        return node.inputs[0]

    def build_clip_graph(bound):
        b = wb.GraphBuilder()
        return b.build(b.neg(b.clip(b.input("x", (50,)), -bound, bound)))

    with pytest.raises(wb.WrongRuleError, match="step 1"):
        wb.apply(build_clip_graph(6), drop_clip)
    with pytest.raises(wb.WrongRuleError) as raised:
        wb.apply(build_clip_graph(1e6), drop_clip, inputs={"x": np.full(50, 1e7, "float32")})
    assert raised.value.counterexample.expected.max() == 1e6


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda node, b: b.transpose(node.inputs[0]),
            r"returns float32\[32, 16\] instead of float32\[16, 32\]",
        ),
        (lambda node, b: b.producer(None).op, "fails at Relu 'last'. AttributeError"),
        (lambda node, b: b.abs(node.outputs[0]), "depends on the node that it replaces"),
        (lambda node, b: b.producer(node.inputs[0]), "is a node, where a tensor is needed"),
        (lambda node, b: True, "must return None or 1 tensor"),
        (lambda node, b: build_model().inputs[1], "tensor of another graph"),
        (lambda node, b: b.relu(node.inputs[0]), "do not converge"),
    ],
)
def test_invalid_rule_error_names_its_cause(function, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.apply(build_model(), wb.rule("Relu")(function))


def test_invalid_call_error_names_its_cause():
    for call, message in {
        lambda: wb.rule(lambda node: None): "a node and a builder",
        lambda: wb.apply(build_model(), lambda node, b: None): "Put `@wb.rule` above",
        lambda: wb.apply(build_model(), "fold_pads"): "Did you mean 'fold_pad'",
        lambda: wb.apply(build_model(), factor, at="back"): "applies at 'back'",
        lambda: wb.rule("batch_normalization"): "Did you mean 'BatchNormalization'",
        lambda: wb.apply(build_model()): "at least one rule",
        lambda: wb.cut(build_model(), ["summ"]): "Did you mean 'sum'",
    }.items():
        with pytest.raises(wb.WorkbenchError, match=message):
            call()


def test_once_with_multiple_outputs_and_opaque_operators():
    @wb.rule("Add")
    def commute_add(node, b):
        return b.add(*node.inputs[::-1])

    @wb.rule("Split")
    def split_to_slices(node, b):
        return [b.slice(node.inputs[0], starts=2 * n, ends=2 * n + 2, axes=0) for n in range(2)]

    @wb.rule("CumSum")
    def cumsum_to_matmul(node, b):
        return b.matmul(node.inputs[0], np.triu(np.ones((2, 2))))

    b = wb.GraphBuilder()
    graph = b.build(b.cum_sum(b.add(*b.split(b.input("x", (4,)), outputs=2)), 0))
    result = wb.apply(graph, commute_add, split_to_slices, cumsum_to_matmul, once=True)
    assert ops(result.graph) == ["Slice", "Slice", "Add", "MatMul"]
    assert wb.run(result.graph, {"x": np.float32([1, 2, 3, 4])})["cumsum"].tolist() == [4, 10]


def test_a_rule_is_applied_in_the_view_undone_and_copied_as_code():
    graph = wb.examples.residual_block(4, 6)
    view = GraphView(graph)
    view.canvas.click(make_key("node", "conv1"))
    assert view.applicable == ["fold_pad", "fold_batch_norm"]
    for name, rule in (("conv1", "fold_pad"), ("tanh", "merge_common_node"), ("conv1", "fold_batch_norm")):
        view.select(name)
        view.details.click(make_key("rule", rule))
        assert view.error == ""
    view.undo_button.click()
    assert (view.selected.name, len(view.graph.nodes)) == ("conv1", len(graph.nodes) - 2)
    assert make_key("node", "pad") not in view.canvas.content
    exec(view.code, scope := {"wb": wb, "graph": graph})
    assert list(map(str, scope["result"].graph.nodes)) == list(map(str, view.graph.nodes))
    assert wb.verify(view.result).ok
    view.undo()
    view.undo()
    assert view.graph is graph
    with pytest.raises(wb.WorkbenchError, match="nothing to undo"):
        view.undo()


def test_view_lists_user_rules_and_rejects_a_wrong_one():
    view = GraphView(graph := build_model())
    view.select("last")
    assert "relu_of_a_sum" in view.applicable
    view.details.click(make_key("rule", "relu_of_a_sum"))
    assert "but after the rule" in view.error
    assert view.graph is graph
    view.select("sum")
    view.apply(factor)
    assert view.code == "result = wb.apply(graph, factor, at='sum')"


def test_selected_subgraph_is_extracted_with_the_same_values():
    view = GraphView(graph := wb.examples.residual_block(4, 6))
    for name in ("relu", "conv1", "gate", "norm1", "gate"):
        view.canvas.click(make_key("node", name), shift=True)
    subgraph = view.cut()
    assert (ops(subgraph), subgraph.inputs[0].name) == (["Conv", "BatchNormalization", "Relu"], "pad")
    assert "wb.cut(graph" in view.details.content
    values = wb.compile(graph, "reference").trace(wb.sample_inputs(graph))
    outputs = wb.run(wb.load(wb.to_onnx(subgraph)), {"pad": values["pad"]}, "onnxruntime")
    np.testing.assert_allclose(outputs["relu"], values["relu"], atol=1e-5)


def test_apply_continues_from_a_derivation():
    b = wb.GraphBuilder()
    x = b.neg(b.neg(b.input("x", (1, 2, 4, 4))))
    derived = wb.mutate(b.build(b.conv(x, np.ones((2, 2, 3, 3), "float32"))))[1]
    result = wb.apply(derived, double_negation)
    assert result.steps[:-1] == derived.steps and result.steps[-1].rule == "double_negation"
    assert all(wb.verify_steps(result)) and result.find_counterexample(1) is None


def test_node_instead_of_its_name_raises():
    graph = wb.examples.residual_block(4, 6)
    with pytest.raises(wb.WorkbenchError, match="There is no node"):
        wb.apply(graph, "fold_pad", at=graph.node("conv1"))
