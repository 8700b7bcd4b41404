"""Inlines a model's local functions, with the default values of their attributes."""

from collections.abc import Sequence
from graphlib import TopologicalSorter

import onnx
import onnx.inliner

from workbench.graph.protobuf import walk_nodes


def _get_callee(node: onnx.NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def inline_functions(model: onnx.ModelProto, functions: Sequence[onnx.FunctionProto]) -> onnx.ModelProto:
    """Return `model` with each call of `functions` inlined. `model` must have no functions, and may be modified.

    onnx's inliner ignores default attributes. Whether a nested call omits an attribute is known only once its caller
    is inlined, so callers are inlined first, one level at a time."""
    functions_by_key = {
        (function.domain, function.name, function.overload): function for function in functions
    }
    sorter = TopologicalSorter(dict.fromkeys(functions_by_key, ()))
    for key, function in functions_by_key.items():
        for callee in {
            _get_callee(node) for outer in function.node for node in walk_nodes(outer)
        } & functions_by_key.keys():
            sorter.add(callee, key)
    sorter.prepare()
    while sorter.is_active():
        level = {key: functions_by_key[key] for key in sorter.get_ready()}
        for node in (node for outer in model.graph.node for node in walk_nodes(outer)):
            if callee_function := level.get(_get_callee(node)):
                attribute_names = {attribute.name for attribute in node.attribute}
                node.attribute.extend(
                    a for a in callee_function.attribute_proto if a.name not in attribute_names
                )
        model.functions.extend(level.values())
        for function in model.functions:  # as in onnxruntime, a body is read in the model's opsets
            function.ClearField("opset_import")
            function.opset_import.extend(model.opset_import)
        model = onnx.inliner.inline_local_functions(model)
        sorter.done(*level)
    return model
