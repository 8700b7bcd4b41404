"""Name-independent signatures of nodes, by which a node is recognized in another model.

A defined operator is identified by its stages, so that `axis=-1` and `axis=2` can have the same signature."""

import hashlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from workbench.graph.algorithms import sort_topologically
from workbench.graph.ir import Graph, Node, Tensor
from workbench.onnx_io.constant_folding import is_pure

_COMMUTATIVE = {"Add", "Mul", "Max", "Min", "Sum", "Mean", "And", "Or", "Xor", "Equal"}


def is_commutative(node: Node) -> bool:
    return node.op in _COMMUTATIVE


def get_all_operands(node: Node) -> list[Tensor | None]:
    return [*node.inputs, *node.captures]


def digest_array(array: Any) -> Hashable:
    values = np.asarray(array)
    data: Any = (
        repr(values.tolist()).encode() if values.dtype.hasobject else values.reshape(-1).view(np.uint8)
    )
    return values.shape, values.dtype, hashlib.sha1(data, usedforsecurity=False).digest()


def _iterate_attributes(proto: Any, tensor_ids: dict[str, int]) -> Iterator[Hashable]:
    """Yield the attributes of the ONNX node `proto`. Tensors in a subgraph are numbered in order of appearance."""
    for attribute in sorted(proto.attribute, key=lambda attribute: attribute.name):
        if not attribute.HasField("g"):
            unnamed = type(attribute).FromString(attribute.SerializeToString())
            if unnamed.HasField("t"):
                unnamed.t.ClearField("name")
            yield unnamed.SerializeToString()
            continue
        from onnx.numpy_helper import to_array

        body = attribute.g
        yield attribute.name, tuple(digest_array(to_array(tensor)) for tensor in body.initializer)
        names = [value.name for value in (*body.input, *body.initializer)]
        for body_node in body.node:
            yield body_node.op_type, tuple(_iterate_attributes(body_node, tensor_ids))
            names += [*body_node.input, *body_node.output]
        names += [value.name for value in body.output]
        yield tuple(tensor_ids.setdefault(name, len(tensor_ids)) for name in names)


def get_operator_id(node: Node) -> Hashable:
    """Return the operator's name and domain. The domain distinguishes onnxruntime's blocked Conv from ONNX's."""
    return node.op, node.proto.domain.removesuffix("ai.onnx") if node.proto else ""


def compute_signature(node: Node) -> Hashable:
    """Return a key for the function that `node` computes, independent of its operands' values."""
    if node.definition is None:
        return (
            get_operator_id(node),
            tuple(_iterate_attributes(node.proto, {})),
            tuple(t.type_text for t in node.outputs),
        )
    return node.op, node.definition.stages, tuple(map(digest_array, node.definition.tables.values()))


class LabeledGraph:
    """A graph with an integer label for each node. Nodes with equal signatures and weights have equal labels.

    A tensor computed from constants counts as a weight, identified by its value if `values` has it."""

    def __init__(self, graph: Graph, values: Mapping[str, Any], label_ids: dict[Hashable, int]) -> None:
        self.graph, self.values = graph, values
        self.order = sort_topologically(reversed(graph.nodes))
        self.weights: dict[Tensor, int] = {}
        self.labels: dict[Node, int] = {}
        self._downstream_hashes: dict[tuple[Node, int], int] = {}

        def intern_key(key: Hashable) -> int:
            return label_ids.setdefault(key, len(label_ids))

        for tensor in (*graph.constants, *graph.defaults):
            self.weights[tensor] = intern_key(digest_array(self.get_value(tensor)))
        for node in self.order:
            weights = [self.weights.get(tensor, -1) if tensor else -2 for tensor in get_all_operands(node)]
            if is_commutative(node):
                types = (tensor.type_text for tensor in node.inputs if tensor)
                label = intern_key((node.op, tuple(sorted(zip(weights, types)))))
            else:
                label = intern_key((compute_signature(node), tuple(weights)))
            self.labels[node] = label
            if -1 not in weights and is_pure(node):
                for output_index, tensor in enumerate(node.outputs):
                    value = self.get_value(tensor)
                    is_array = isinstance(value, np.ndarray)
                    self.weights[tensor] = intern_key(
                        digest_array(value) if is_array else (label, output_index)
                    )

    def get_value(self, tensor: Tensor) -> Any:
        """Return the value of `tensor`, or None if it is computed and the model was not run."""
        if tensor.is_constant:
            return tensor.value
        return self.values.get(tensor.name, self.graph.defaults.get(tensor))

    def get_variable_operands(self, node: Node) -> list[Tensor]:
        """The operands that depend on the model's inputs."""
        return [tensor for tensor in get_all_operands(node) if tensor and tensor not in self.weights]

    def get_consumers(self, tensor: Tensor) -> list[Node]:
        return list(self.graph.consumers.get(tensor, ()))

    def hash_downstream(self, node: Node, depth: int = 4) -> int:
        """Hash the operators up to `depth` nodes downstream of `node`, to distinguish nodes with equal labels."""
        if (node, depth) not in self._downstream_hashes:
            consumer_hashes = [
                hash(
                    (
                        self.hash_downstream(consumer, depth - 1),
                        is_commutative(consumer) or get_all_operands(consumer).index(tensor),
                    )
                )
                for tensor in (node.outputs if depth else ())
                for consumer in self.get_consumers(tensor)
            ]
            self._downstream_hashes[node, depth] = hash(
                (node.op, node.outputs[0].shape, tuple(sorted(consumer_hashes)))
            )
        return self._downstream_hashes[node, depth]
