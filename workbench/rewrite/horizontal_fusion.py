"""Horizontal fusion: GEMMs or convolutions that share an operand become one wider operator.

[x·A, x·B] = split(x·[A | B])"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from workbench.graph.ir import Node, Step
from workbench.graph.nodes import make_node
from workbench.graph.standard import is_standard
from workbench.rewrite.engine import Change, Workspace
from workbench.rewrite.weight_folding import fold_weights


class _ConcatAxes(NamedTuple):
    """The axis along which each unshared operand is concatenated, and the axis along which the result is split."""

    operands: tuple[int, ...]
    result: int


def _find_concat_axes(node: Node, shared_index: int) -> _ConcatAxes | None:
    """Return the axes for fusing `node` with nodes that share input `shared_index`, or None if it cannot fuse."""
    if node.is_opaque or not is_standard(node) or not node.outputs[0].size:
        return None
    unshared = [
        tensor.operand for index, tensor in enumerate(node.inputs) if tensor and index != shared_index
    ]
    if node.op == "MatMul" and min(tensor.operand.rank for tensor in node.operands) > 1:
        return _ConcatAxes((-1 - shared_index,), -1 - shared_index)
    if shared_index or any(bias.shape != node.outputs[0].operand.shape[1:2] for bias in unshared[1:]):
        return None
    if node.op == "Gemm":
        return _ConcatAxes((0 if node.attrs.get("transB") else 1, 0)[: len(unshared)], 1)
    return (
        _ConcatAxes((0, 0)[: len(unshared)], 1)
        if node.op == "Conv" and node.attrs.get("group", 1) == 1
        else None
    )


def _compute_fusion_key(node: Node, shared_index: int) -> object:
    """Return a key that is equal for nodes that can be fused, or None if `node` cannot be fused."""
    if (
        len(node.inputs) < 2
        or len(node.operands) < len(node.inputs)
        or (concat_axes := _find_concat_axes(node, shared_index)) is None
    ):
        return None
    unshared = [tensor for index, tensor in enumerate(node.inputs) if tensor and index != shared_index]
    shapes = [
        [n for axis, n in enumerate(t.operand.shape) if axis != concat_axis % t.operand.rank]
        for t, concat_axis in zip(unshared, concat_axes.operands)
    ]
    return (
        node.op,
        dict(node.attrs),
        node.inputs[shared_index],
        shapes,
        [tensor.is_constant for tensor in unshared],
    )


def _has_internal_dependency(group: Sequence[Node], shared_index: int, graph: Workspace) -> bool:
    """Return whether a node of `group` depends on another's result, so that fusing them would create a cycle."""
    stack = [tensor for node in group for tensor in node.operands if tensor is not node.inputs[shared_index]]
    visited: set[Node] = set()
    while stack:
        if (producer := graph.producer(stack.pop())) and producer not in visited:
            visited.add(producer)
            stack += producer.operands
    return not visited.isdisjoint(group)


def find_fusible_siblings(node: Node, graph: Workspace) -> tuple[list[Node], int] | None:
    """Return the fusion group that starts with `node` and the index of its shared operand, or None."""
    for index, shared in enumerate(node.inputs[:2]):
        if shared and (key := _compute_fusion_key(node, index)):
            readers = graph.consumers(shared)
            fusible = (
                other for other in readers if other.op == node.op and _compute_fusion_key(other, index) == key
            )
            if (
                next(fusible) is node
                and (group := [node, *fusible])[1:]
                and not _has_internal_dependency(group, index, graph)
            ):
                return group, index
    return None


def merge_products(group: Sequence[Node], shared_index: int, graph: Workspace) -> Iterator[Step]:
    """Replace `group` with one wider node and a Split, and fold the concatenation of constant operands."""
    if _has_internal_dependency(group, shared_index, graph):  # an earlier fusion may have added one
        return
    first = group[0]
    concat_axes, inputs, concats = _find_concat_axes(first, shared_index), list(first.inputs), []
    assert concat_axes is not None
    unshared_indices = (index for index in range(len(inputs)) if index != shared_index)
    for index, axis in zip(unshared_indices, concat_axes.operands):
        stem, operands = f"{first.name}.joined", [node.inputs[index] for node in group]
        node_name, tensor_name = graph.generate_node_name(stem), graph.generate_tensor_name(stem)
        concats.append(make_node("Concat", node_name, operands, {"axis": axis}, [tensor_name]))
        inputs[index] = concats[-1].outputs[0]
    merged = make_node(
        first.op, first.name, inputs, first.attrs, [graph.generate_tensor_name(f"{first.name}.merged")]
    )
    results = [node.outputs[0] for node in group]
    attrs = {
        "axis": concat_axes.result,
        "split": tuple(tensor.operand.shape[concat_axes.result] for tensor in results),
    }
    split = make_node(
        "Split", graph.generate_node_name(f"{first.name}.split"), merged.outputs, attrs, results
    )
    reason = f"These {len(group)} {first.op}s share an operand, so one wider {first.op} computes them all."
    yield graph.apply(merge_products.__name__, Change(reason, group, [*concats, merged, split]))
    for concat in concats:
        yield from fold_weights(concat, graph)
