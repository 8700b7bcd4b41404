"""Each built-in rule matches where its preconditions hold, and nowhere else."""

import numpy as np
import pytest

import workbench as wb
from tests.support.oracle import (
    check_model,
    list_ops,
    make_int64_array,
    make_onnx_model,
    make_onnx_node,
    make_random_array,
)
from workbench.graph.nodes import make_node
from workbench.rewrite import cleanup
from workbench.rewrite.engine import Change, rewrite

X = {"x": make_random_array(2, 4, 6, 6)}
MATRIX = {"x": make_random_array(6, 6)}
STATISTICS = {
    "s": make_random_array(6),
    "b": make_random_array(6, seed=1),
    "m": make_random_array(6, seed=2),
    "v": np.abs(make_random_array(6)) + 0.5,
}
NORM = make_onnx_node("BatchNormalization", ["t", "s", "b", "m", "v"], ["y"], epsilon=0.01)


def list_optimized_ops(nodes, inputs=X, constants=None, outputs=("y",), **options):
    return list_ops(check_model(make_onnx_model(nodes, inputs, constants, outputs), inputs, **options).graph)


@pytest.mark.parametrize(
    ("op", "inputs", "weights", "attrs"),
    [
        ("Conv", X, (6, 4, 3, 3), {}),
        ("Conv", X, (6, 2, 3, 3), {"group": 2}),
        ("ConvTranspose", X, (4, 3, 2, 2), {"group": 2}),
        ("Gemm", MATRIX, (6, 6), {"alpha": 2.0, "beta": 0.5}),
        ("Gemm", MATRIX, (6, 6), {"transB": 1}),
    ],
)
@pytest.mark.parametrize("bias", [[], ["c"]])
def test_batch_norm_folds(op, inputs, weights, attrs, bias):
    constants = STATISTICS | {"w": make_random_array(*weights), "c": make_random_array(6, seed=3)}
    assert list_optimized_ops(
        [make_onnx_node(op, ["x", "w", *bias], ["t"], **attrs), NORM], inputs, constants
    ) == [op]


@pytest.mark.parametrize(
    ("consumer", "shape", "is_folded"),
    [
        (make_onnx_node("Mul", ["c", "t"], ["y"]), (6, 1, 1), True),
        (make_onnx_node("Div", ["t", "c"], ["y"]), (), True),
        (make_onnx_node("Sub", ["c", "t"], ["y"]), (1, 6, 1, 1), True),
        (make_onnx_node("Div", ["c", "t"], ["y"]), (), False),
        (
            make_onnx_node("Add", ["t", "c"], ["y"]),
            (6,),
            False,
        ),  # along the width, which equals the channel count
        (make_onnx_node("Add", ["t", "c"], ["y"]), (1, 1, 6, 1, 1), False),  # raises the rank
        (make_onnx_node("Mul", ["t", "t"], ["y"]), (), False),
    ],
)
def test_only_per_channel_affine_operators_fold(consumer, shape, is_folded):
    constants = {"w": np.abs(make_random_array(6, 4, 1, 1)), "c": make_random_array(*shape)}
    actual_ops = list_optimized_ops(
        [make_onnx_node("Conv", ["x", "w"], ["t"]), consumer], {"x": np.abs(X["x"])}, constants
    )
    assert actual_ops == ["Conv"] + [consumer.op_type] * (not is_folded)


def test_affine_chain_folds_in_one_step():
    nodes = [
        make_onnx_node("MatMul", ["x", "w"], ["a"]),
        make_onnx_node("Mul", ["a", "s"], ["c"]),
        make_onnx_node("Add", ["c", "b"], ["t"]),
        NORM,
    ]
    result = check_model(make_onnx_model(nodes, MATRIX, STATISTICS | {"w": make_random_array(6, 6)}), MATRIX)
    assert list_ops(result.graph) == ["Gemm"] and [step.rule for step in result.steps] == ["fold_scale"]


def test_graph_output_is_not_folded_away():
    nodes = [make_onnx_node("Conv", ["x", "w"], ["t"]), NORM]
    constants = STATISTICS | {"w": make_random_array(6, 4, 1, 1)}
    assert list_optimized_ops(nodes, X, constants, ["y", "t"]) == ["Conv", "BatchNormalization"]


def test_fold_that_overflows_float16_is_rejected():
    b = wb.GraphBuilder()
    y = b.matmul(b.input("x", (1, 2), "float16"), np.full((2, 2), 300.0))
    assert list_ops(wb.optimize(b.build(b.mul(y, 300))).graph) == ["MatMul", "Mul"]


WINDOW = {"kernel_shape": [3, 3], "strides": [2, 2]}
ASYMMETRIC_PADS = make_int64_array(0, 0, 1, 0, 0, 0, 2, 1)
SYMMETRIC_PADS = make_int64_array(0, 0, 1, 0, 0, 0, 1, 0)


@pytest.mark.parametrize(
    ("reader", "pads", "value", "is_folded"),
    [
        (make_onnx_node("Conv", ["t", "w"], ["y"], auto_pad="VALID", **WINDOW), ASYMMETRIC_PADS, 0, True),
        (
            make_onnx_node("Conv", ["t", "w"], ["y"], auto_pad="SAME_UPPER", **WINDOW),
            ASYMMETRIC_PADS,
            0,
            True,
        ),
        (make_onnx_node("Conv", ["t", "w"], ["y"]), ASYMMETRIC_PADS, 1, False),
        (make_onnx_node("Conv", ["t", "w"], ["y"]), -ASYMMETRIC_PADS, 0, False),
        (make_onnx_node("Conv", ["t", "w"], ["y"]), make_int64_array(1, 0, 1, 1, 0, 0, 1, 1), 0, False),
        (make_onnx_node("MaxPool", ["t"], ["y"], **WINDOW), ASYMMETRIC_PADS, 0, False),
        (make_onnx_node("MaxPool", ["t"], ["y"], **WINDOW), ASYMMETRIC_PADS, -np.inf, True),
        (make_onnx_node("AveragePool", ["t"], ["y"], **WINDOW), SYMMETRIC_PADS, 0, True),
        (make_onnx_node("AveragePool", ["t"], ["y"], **WINDOW), ASYMMETRIC_PADS, 0, False),
        (make_onnx_node("AveragePool", ["t"], ["y"], pads=[1, 1, 1, 1], **WINDOW), SYMMETRIC_PADS, 0, False),
    ],
)
def test_pad_folds(reader, pads, value, is_folded):
    constants = {"w": make_random_array(3, 4, 3, 3), "p": pads, "v": np.float32(value)}
    actual_ops = list_optimized_ops(
        [make_onnx_node("Pad", ["x", "p", "v"], ["t"]), reader], {"x": -np.abs(X["x"])}, constants
    )
    assert actual_ops == ["Pad"] * (not is_folded) + [reader.op_type]


def test_equal_shapes_do_not_imply_a_no_op():
    constants = {"a": make_int64_array(-1), "b": make_int64_array(-99), "c": make_int64_array(0)}
    nodes = [
        make_onnx_node("Slice", ["x", "a", "b", "c", "a"], ["t"]),
        make_onnx_node("Neg", ["t"], ["n"]),
        make_onnx_node("Transpose", ["n"], ["u"]),
        make_onnx_node("Relu", ["u"], ["y"]),
    ]
    assert list_optimized_ops(nodes, MATRIX, constants) == ["Slice", "Neg", "Transpose", "Relu"]


@pytest.mark.parametrize("outputs", [["y"], ["t", "y"], ["y", "x"], ["z", "y"], ["k", "y"]])
def test_outputs_keep_their_names_and_order(outputs):
    nodes = [
        make_onnx_node("Identity", ["x"], ["t"]),
        make_onnx_node("Relu", ["t"], ["z"]),
        make_onnx_node("Relu", ["x"], ["u"]),
    ]
    nodes += [make_onnx_node("Identity", ["u"], ["y"]), make_onnx_node("Neg", ["c"], ["k"])]
    actual_ops = list_optimized_ops(nodes, MATRIX, {"c": make_random_array(3)}, outputs)
    assert "Neg" not in actual_ops and actual_ops.count("Relu") == 1


def test_random_operators_are_neither_folded_nor_merged():
    nodes = [make_onnx_node("RandomNormal", [], [name], shape=[3]) for name in "ab"] + [
        make_onnx_node("Sub", ["a", "b"], ["y"])
    ]
    assert list_ops(wb.optimize(wb.load(make_onnx_model(nodes, {}))).graph) == [
        "RandomNormal",
        "RandomNormal",
        "Sub",
    ]


def test_folding_limits_the_growth_of_constants():
    b = wb.GraphBuilder()
    graph = b.build(b.add(b.input("x", (2000, 2000)), b.expand(make_random_array(2000), (2000, 2000))))
    assert list_ops(wb.optimize(graph).graph) == ["Expand", "Add"]


def test_history_replays_and_weights_are_shared():
    graph = wb.examples.residual_block()
    result = wb.optimize(graph, budget=0)
    assert {step.rule for step in result.steps} >= {rule.__name__ for rule in cleanup.RULES} | {"fold_pad"}
    assert result.graph_at(0) is graph and len(graph.nodes) == 14 and len(result.graph.nodes) == 6
    assert all(wb.verify(graph, result.graph_at(count)).ok for count in range(len(result.steps) + 1))
    assert result.graph_at(5).tensors["conv1.weight"].value is graph.tensors["conv1.weight"].value
    assert not wb.optimize(result.graph, budget=0).steps


def test_a_long_chain_needs_no_recursion():
    b = wb.GraphBuilder()
    x = b.input("x", [3])
    for _ in range(1500):
        x = b.neg(b.identity(x))
    graph = wb.optimize(wb.load(wb.to_onnx(b.build(y=x)))).graph
    assert list_ops(graph) == ["Neg"] * 1500
    assert wb.run(graph, {"x": make_random_array(3)})["y"].tolist() == make_random_array(3).tolist()


def test_verify_reports_the_incorrect_step():
    def drop_relu(matched_node, _):
        if matched_node.op == "Relu":
            return Change(
                "Incorrect.",
                [matched_node],
                [make_node("Identity", matched_node.name, matched_node.inputs, {}, matched_node.outputs)],
            )
        return None

    graph = wb.examples.residual_block()
    result = rewrite(graph, cleanup.RULES, [drop_relu], cleanup.RULES)
    check = wb.verify(graph, result.graph)
    assert not check.ok and check.step.rule == "drop_relu" and check.step_number == 5
    assert [bool(entry) for entry in wb.verify_steps(result)] == [True] * 4 + [False, True]


def test_non_converging_rules_raise():
    with pytest.raises(wb.WorkbenchError, match="do not converge"):
        rewrite(
            wb.examples.masked_where(),
            [lambda matched_node, _: Change("Again.", [matched_node], [matched_node])],
        )


@pytest.mark.parametrize("options", [{"budget": -1}, {"backend": "gpu"}, {"threads": 0}])
def test_invalid_options_raise(options):
    with pytest.raises(wb.WorkbenchError, match=next(iter(options))):
        wb.optimize(wb.examples.masked_where(), **options)
