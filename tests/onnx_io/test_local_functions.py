"""Local functions are inlined on load, with their default and graph attributes."""

import numpy as np
import pytest
from onnx import AttributeProto, helper, numpy_helper

import workbench as wb
from tests.support.onnx_models import (
    RANK3_INPUTS,
    SMALL_INPUTS,
    make_subgraph,
)
from tests.support.oracle import (
    assert_outputs_close,
    check_model,
    list_ops,
    make_int64_array,
    make_onnx_model,
    make_onnx_node,
    run_onnxruntime,
)

OPSETS = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]


def add_reference(node, name, referenced, attribute_type=AttributeProto.FLOAT):
    node.attribute.append(helper.make_attribute_ref(name, attribute_type, ref_attr_name=referenced))
    return node


def make_function(name, nodes, inputs=("a",), attributes=(), **defaults):
    protos = [helper.make_attribute(key, value) for key, value in defaults.items()]
    return helper.make_function("local", name, inputs, ["b"], nodes, OPSETS, attributes, protos)


def make_model_with_functions(nodes, inputs, functions):
    proto = make_onnx_model(nodes, inputs, opset=18)
    proto.opset_import.append(OPSETS[1])
    proto.functions.extend(functions)
    return proto


def test_local_functions_are_inlined():
    proto = make_onnx_model([make_onnx_node("Twice", ["x"], ["y"], domain="local")], RANK3_INPUTS)
    body = [make_onnx_node("Add", ["a", "a"], ["b"])]
    proto.functions.append(helper.make_function("local", "Twice", ["a"], ["b"], body, proto.opset_import))
    proto.opset_import.append(helper.make_opsetid("local", 1))
    assert list_ops(check_model(proto, RANK3_INPUTS).graph) == ["Add"]


@pytest.mark.parametrize(
    ("callee", "attrs", "slope"),
    [
        ("Inner", {}, 0.5),
        ("Inner", {"slope": 0.25}, 0.25),
        ("Forward", {}, 0.5),
        ("Forward", {"gain": 2.0}, 2),
        ("Default", {}, 3),
        ("Branch", {}, 4 * 0.5),
    ],
)
def test_default_attribute_of_a_function(callee, attrs, slope):
    def call_inner(source, result):
        return add_reference(make_onnx_node("Inner", [source], [result], domain="local"), "slope", "gain")

    branch = make_subgraph([call_inner("a", "t"), make_onnx_node("Inner", ["t"], ["r"], domain="local")])
    if_node = make_onnx_node("If", ["c"], ["b"], then_branch=branch, else_branch=branch)
    functions = [
        make_function(
            "Inner", [add_reference(make_onnx_node("LeakyRelu", ["a"], ["b"]), "alpha", "slope")], slope=0.5
        ),
        make_function("Forward", [call_inner("a", "b")], attributes=["gain"]),
        make_function("Default", [call_inner("a", "b")], gain=3.0),
        make_function("Branch", [if_node], ("a", "c"), gain=4.0),
    ]
    inputs = SMALL_INPUTS | {"c": np.array(True)}
    call = make_onnx_node(callee, ["x", "c"][: 1 + (callee == "Branch")], ["y"], domain="local", **attrs)
    graph = wb.load(make_model_with_functions([call], inputs, functions))
    outputs = {"y": np.where(SMALL_INPUTS["x"] < 0, SMALL_INPUTS["x"] * slope, SMALL_INPUTS["x"])}
    assert_outputs_close(wb.run(graph, inputs, "reference"), outputs)
    assert_outputs_close(run_onnxruntime(wb.to_onnx(graph), inputs), outputs)


def test_function_with_a_graph_attribute_and_a_sparse_constant():
    values, indices = (
        numpy_helper.from_array(np.float32([5, 7]), "v"),
        numpy_helper.from_array(make_int64_array(1, 4)),
    )
    constant = make_onnx_node(
        "Constant", [], ["r"], sparse_value=helper.make_sparse_tensor(values, indices, [2, 3])
    )
    if_node = make_onnx_node("If", ["a"], ["b"], else_branch=make_subgraph([constant]))
    function = make_function(
        "Choose", [add_reference(if_node, "then_branch", "g", AttributeProto.GRAPH)], attributes=["g"]
    )
    call = make_onnx_node("Choose", ["c"], ["y"], domain="local", g=make_subgraph([constant]))
    proto = make_model_with_functions(
        [make_onnx_node("Constant", [], ["c"], value=numpy_helper.from_array(np.array(True))), call],
        {},
        [function],
    )
    assert wb.run(wb.load(proto), {}, "reference")["y"].tolist() == [[0, 5, 0], [0, 7, 0]]
