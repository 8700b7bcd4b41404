"""Small ONNX models, subgraphs and inputs that several tests of import and export use."""

import onnx
from onnx import TensorProto, helper

import workbench as wb
from tests.support.oracle import (
    assert_outputs_close,
    make_onnx_model,
    make_onnx_node,
    make_random_array,
    run_onnxruntime,
)

RANK3_INPUTS = {"x": make_random_array(2, 3, 4)}
IMAGE_INPUTS = {"x": make_random_array(1, 2, 5, 7)}
MATRIX_INPUTS = {"x": make_random_array(2, 40)}
SMALL_INPUTS = {"x": make_random_array(2, 3)}


def make_matmul_model():
    return make_onnx_model(
        [make_onnx_node("MatMul", ["x", "w"], ["y"])], RANK3_INPUTS, {"w": make_random_array(4, 600)}
    )


def make_two_layer_model(seed=0):
    constants = {
        "w": make_random_array(40, 60, seed=seed),
        "v": make_random_array(60, 33, seed=seed),
        "b": make_random_array(33),
    }
    return make_onnx_model(
        [make_onnx_node("MatMul", ["x", "w"], ["t"]), make_onnx_node("Gemm", ["t", "v", "b"], ["y"])],
        MATRIX_INPUTS,
        constants,
    )


def make_negating_loop_body():
    types = {"i": TensorProto.INT64, "c": TensorProto.BOOL, "v": TensorProto.FLOAT}
    types |= {"d": TensorProto.BOOL, "w": TensorProto.FLOAT}
    values = [helper.make_tensor_value_info(name, element_type, []) for name, element_type in types.items()]
    nodes = [make_onnx_node("Identity", ["c"], ["d"]), make_onnx_node("Neg", ["v"], ["w"])]
    return helper.make_graph(nodes, "body", values[:3], values[3:])


def make_typed_model(nodes, inputs, constants=None, outputs=("y",), opset=18):
    """Return a model that declares the dtype and rank of each output, as the checker requires."""
    proto = make_onnx_model(nodes, inputs, constants, outputs, opset)
    for output, array in zip(proto.graph.output, run_onnxruntime(proto, inputs).values()):
        element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        output.type.CopyFrom(helper.make_tensor_type_proto(element_type, [None] * array.ndim))
    return proto


def check_round_trip(proto, inputs):
    """Compare the loaded, the saved and the reloaded model with onnxruntime. Return the graph and the saved model."""
    outputs, graph = run_onnxruntime(proto, inputs), wb.load(proto)
    saved = wb.to_onnx(wb.optimize(graph, budget=0).graph)
    onnx.checker.check_model(saved, full_check=True)
    assert_outputs_close(run_onnxruntime(saved, inputs), outputs)
    for version in (graph, wb.load(saved)):
        assert_outputs_close(wb.run(version, inputs, "reference"), outputs)
    return graph, saved


def make_branch(*nodes):
    return helper.make_graph(
        nodes, "branch", [], [helper.make_tensor_value_info("r", TensorProto.FLOAT, None)]
    )


def make_subgraph(nodes, element_type=TensorProto.FLOAT):
    return helper.make_graph(nodes, "subgraph", [], [helper.make_tensor_value_info("r", element_type, None)])
