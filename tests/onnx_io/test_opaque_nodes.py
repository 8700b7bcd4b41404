"""Nodes whose operators have no definition: their inferred shapes, their subgraphs, and how they run and are saved."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import workbench as wb
from tests.support.onnx_models import (
    RANK3_INPUTS,
    SMALL_INPUTS,
    check_round_trip,
    make_branch,
    make_subgraph,
    make_typed_model,
)
from tests.support.oracle import (
    check_model,
    list_ops,
    make_int64_array,
    make_onnx_model,
    make_onnx_node,
    make_random_array,
)


def test_defined_nodes_are_compiled_around_opaque_nodes():
    nodes = [
        make_onnx_node("Relu", ["x"], ["r"]),
        make_onnx_node("TopK", ["r", "k"], ["top", "indices"]),
        make_onnx_node("Neg", ["top"], ["y"]),
        make_onnx_node("NonZero", ["r"], ["where"]),
        make_onnx_node("Add", ["where", "k"], ["z"]),
    ]
    graph = check_model(
        make_onnx_model(nodes, RANK3_INPUTS, {"k": make_int64_array(2)}, ["y", "z"]),
        RANK3_INPUTS,
        generated=False,
    ).graph
    assert [node.is_opaque for node in graph.nodes] == [False, True, False, True, True]
    assert graph.outputs[1].shape is None
    assert [kernel.kind for kernel in wb.compile(graph).kernels] == ["map", "opaque", "map", "opaque"]


def test_onnxruntime_contrib_operator():
    proto = make_onnx_model(
        [make_onnx_node("Gelu", ["x"], ["t"], domain="com.microsoft"), make_onnx_node("Neg", ["t"], ["y"])],
        RANK3_INPUTS,
    )
    proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    assert [node.is_opaque for node in check_model(proto, RANK3_INPUTS, generated=False).graph.nodes] == [
        True,
        False,
    ]


def test_unknown_operator_loads_and_saves():
    proto = make_onnx_model([make_onnx_node("Custom", ["x"], ["y"], domain="acme", level=3)], RANK3_INPUTS)
    proto.opset_import.append(helper.make_opsetid("acme", 2))
    graph = wb.optimize(wb.load(proto)).graph
    saved = wb.to_onnx(graph)
    assert saved.graph.node[0].attribute == proto.graph.node[0].attribute
    assert helper.make_opsetid("acme", 2) in saved.opset_import
    with pytest.raises(wb.WorkbenchError, match="Custom"):
        wb.compile(graph)


@pytest.mark.parametrize("opset", [13, 22])
@pytest.mark.parametrize("condition", [True, False])
def test_captured_tensors_survive_optimization(condition, opset):
    if_node = make_onnx_node(
        "If",
        ["c"],
        ["y"],
        then_branch=make_branch(make_onnx_node("Add", ["t", "k"], ["r"])),
        else_branch=make_branch(make_onnx_node("Neg", ["t"], ["r"])),
    )
    nodes = [
        make_onnx_node("Relu", ["x"], ["u"]),
        make_onnx_node("Identity", ["u"], ["t"]),
        make_onnx_node("Neg", ["j"], ["k"]),
        if_node,
    ]
    inputs = RANK3_INPUTS | {"c": np.array(condition)}
    graph = check_model(
        make_onnx_model(nodes, inputs, {"j": make_random_array(4)}, opset=opset), inputs, generated=False
    ).graph
    assert list_ops(graph) == ["Relu", "If"]


def test_subgraph_of_a_custom_operator_is_saved_unchanged():
    body = make_subgraph(
        [make_onnx_node("Softmax", ["t"], ["u"]), make_onnx_node("Unsqueeze", ["u"], ["r"], axes=[0])]
    )
    nodes = [
        make_onnx_node("ReduceSum", ["x"], ["t"], axes=[0]),
        make_onnx_node("Search", ["x"], ["y"], domain="acme", decoder=body),
    ]
    saved = wb.to_onnx(wb.optimize(wb.load(make_onnx_model(nodes, SMALL_INPUTS, opset=11)), budget=0).graph)
    assert {entry.domain: entry.version for entry in saved.opset_import} == {"": 11, "acme": 1}
    assert [list(node.attribute) for node in saved.graph.node] == [list(node.attribute) for node in nodes]


@pytest.mark.parametrize(
    ("node", "constants"),
    [
        (make_onnx_node("Resize", ["x", "", "s"], ["t"]), {"s": np.float32([1, 1, 0.7, 0.7])}),
        (make_onnx_node("Resize", ["x", "", "s"], ["t"], mode="cubic"), {"s": np.float32([1, 1, 0.7, 0.7])}),
        (make_onnx_node("Resize", ["x", "", "s"], ["t"], mode="linear"), {"s": np.float32([1, 1, 1, 1.05])}),
        (
            make_onnx_node(
                "MaxPool", ["x"], ["t"], kernel_shape=[3, 3], strides=[4, 3], pads=[2] * 4, ceil_mode=1
            ),
            {},
        ),
        (
            make_onnx_node(
                "LpPool", ["x"], ["t"], kernel_shape=[3, 3], strides=[4, 3], pads=[2] * 4, ceil_mode=1
            ),
            {},
        ),
        (make_onnx_node("MaxPool", ["x"], ["t"], kernel_shape=[11, 2]), {}),
        (make_onnx_node("Unsqueeze", ["x", "axes"], ["t"]), {"axes": make_int64_array()}),
    ],
)
def test_shape_is_the_one_that_onnxruntime_computes(node, constants):
    inputs = {"x": make_random_array(1, 1, 10, 10)}
    nodes = [
        node,
        make_onnx_node("Shape", ["t"], ["shape"]),
        make_onnx_node("ConstantOfShape", ["shape"], ["zeros"]),
    ]
    nodes.append(make_onnx_node("Concat", ["t", "zeros"], ["y"], axis=1))
    check_round_trip(make_typed_model(nodes, inputs, constants), inputs)


def test_stale_shape_in_a_subgraph_is_not_used():
    branches = {
        key: make_branch(make_onnx_node("Compress", ["x", "m"], ["r"]))
        for key in ("then_branch", "else_branch")
    }
    for branch in branches.values():
        branch.output[0].type.tensor_type.shape.dim.add(dim_value=3)
    inputs = {"x": make_random_array(3), "m": np.array([True, False, True]), "c": np.array(True)}
    graph = wb.load(
        make_onnx_model(
            [make_onnx_node("If", ["c"], ["t"], **branches), make_onnx_node("Shape", ["t"], ["y"])], inputs
        )
    )
    assert list_ops(graph) == ["If", "Shape"]


def test_non_numpy_dtype_within_one_session():
    nodes = [
        make_onnx_node("Cast", ["x"], ["t"], to=TensorProto.BFLOAT16),
        make_onnx_node("Cast", ["t"], ["y"], to=TensorProto.FLOAT),
    ]
    check_model(make_onnx_model(nodes, RANK3_INPUTS), RANK3_INPUTS, tolerance=0, generated=False)
