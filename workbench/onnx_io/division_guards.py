"""Guards the integer divisions of a model that onnxruntime is about to run.

Its Div and Mod trap on the minimum int32 or int64 divided by -1, which kills the process. Lowered formulas need no
guard."""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping

import numpy as np
import onnx
from onnx import helper, shape_inference

from workbench.graph.ir import Tensor
from workbench.graph.naming import NameGenerator
from workbench.graph.protobuf import (
    find_inner_names,
    get_element_type,
    iter_subgraphs,
    make_typed_tensor,
    make_value_info,
    set_graph_nodes,
    walk_nodes,
)
from workbench.onnx_io.opsets.node_editor import OnnxNodeEditor

_TRAPPING_DTYPES = (np.dtype(np.int32), np.dtype(np.int64))  # narrower integers are divided as int32


def _is_division(node: onnx.NodeProto) -> bool:
    return node.op_type in ("Div", "Mod") and not node.domain and len(node.input) == 2


def guard_divisions(model: onnx.ModelProto, tensors: Mapping[str, Tensor]) -> None:
    """Make the minimum integer divided by -1 wrap around, as in generated code. `tensors` are the main graph's."""
    divisions = [node for outer in model.graph.node for node in walk_nodes(outer) if _is_division(node)]
    if not divisions:
        return
    names = NameGenerator(
        [*tensors, *(n for p in model.graph.node for n in (*p.input, *p.output, *find_inner_names(p)))]
    )
    if any(node.output[0] not in tensors for node in divisions):
        _infer_subgraph_types(model, tensors)
    _guard_graph(model.graph, dict(tensors), names, model.opset_import[0].version)


def _infer_subgraph_types(model: onnx.ModelProto, tensors: Mapping[str, Tensor]) -> None:
    """Give the subgraphs of `model` a `value_info` with the dtypes that ONNX infers."""
    for node in (node for node in model.graph.node if any(True for _ in iter_subgraphs(node))):
        read_names = dict.fromkeys(
            name for inner in walk_nodes(node) for name in inner.input if name in tensors
        )
        graph = helper.make_graph([node], "node", [make_value_info(tensors[name]) for name in read_names], [])
        inferred = shape_inference.infer_shapes(helper.make_model(graph, opset_imports=model.opset_import))
        for original, typed in zip(walk_nodes(node), walk_nodes(inferred.graph.node[0])):
            for subgraph, typed_subgraph in zip(iter_subgraphs(original), iter_subgraphs(typed)):
                subgraph.ClearField("value_info")
                for value in typed_subgraph.value_info:
                    if dtype := value.type.tensor_type.elem_type:
                        subgraph.value_info.append(helper.make_tensor_value_info(value.name, dtype, None))


def _guard_graph(
    graph: onnx.GraphProto, tensors: MutableMapping[str, Tensor], names: NameGenerator, opset: int
) -> None:
    nodes: list[onnx.NodeProto] = []
    for proto in graph.node:
        for subgraph in iter_subgraphs(proto):
            values = (*subgraph.input, *subgraph.value_info, *subgraph.output)
            scope = ChainMap(
                {value.name: make_typed_tensor(value.name, value.type) for value in values}, tensors
            )
            scope.update(
                {
                    t.name: make_typed_tensor(t.name, helper.make_tensor_type_proto(t.data_type, t.dims))
                    for t in subgraph.initializer
                }
            )
            _guard_graph(subgraph, scope, names, opset)
        nodes += _guard_node(OnnxNodeEditor(proto, tensors, names), opset) if _is_division(proto) else [proto]
    if len(nodes) > len(graph.node):
        set_graph_nodes(graph, nodes)


def _guard_node(node: OnnxNodeEditor, opset: int) -> list[onnx.NodeProto]:
    """Divide by 1 instead of -1, and negate those quotients. The remainder is 0 either way."""
    divisor, insert_node = node.get_input(1), node.insert_before
    operands = (node.get_input(0), divisor, node.tensors.get(node.proto.output[0]))
    dtype = next((tensor.dtype for tensor in operands if tensor and tensor.dtype is not None), None)
    if dtype is None and opset >= 11:  # this form is exact for any dtype, but needs Equal on floats
        as_double = insert_node("Cast", divisor.name, to=onnx.TensorProto.DOUBLE)
        is_minus_one = insert_node("Equal", as_double, node.add_constant(-1, "float64"))
        safe_divisor = insert_node(
            "Where", is_minus_one, insert_node("Mul", divisor.name, divisor.name), divisor.name
        )
        if node.op == "Div":
            dividend = node.get_input_name(0)
            node.set_input(
                0, insert_node("Where", is_minus_one, insert_node("Mul", dividend, divisor.name), dividend)
            )
        node.set_input(1, safe_divisor)
    elif (
        dtype is not None
        and dtype in _TRAPPING_DTYPES
        and (divisor.value is None or (divisor.value == -1).any())
    ):
        is_minus_one = insert_node("Equal", divisor.name, node.add_constant(-1, dtype))
        offset = insert_node(
            "Mul", insert_node("Cast", is_minus_one, to=get_element_type(dtype)), node.add_constant(2, dtype)
        )
        node.set_input(1, insert_node("Add", divisor.name, offset))
        if node.op == "Div":
            node.insert_after("Mul", insert_node("Sub", node.add_constant(1, dtype), offset))
    return node.nodes
