"""Split two graphs at the tensors that both compute, so that rounding error cannot accumulate across a split."""

from collections.abc import Sequence
from dataclasses import replace

from workbench.comparison.verification.constants import TensorPair, find_variables
from workbench.comparison.verification.rounding import find_float_primitives
from workbench.graph.algorithms import collect_subgraph_names
from workbench.graph.ir import Graph, Tensor
from workbench.graph.naming import NameGenerator


def find_common_tensors(first: Graph, second: Graph) -> list[TensorPair]:
    """The tensors that both graphs compute from their inputs, with equal names and types."""
    variables = find_variables(first)
    pairs = ((old, second.tensors.get(old.name)) for old in first.producers if old in variables)
    return [
        (old, new)
        for old, new in pairs
        if old.is_static and new is not None and new in second.producers and new.type_text == old.type_text
    ]


def make_split_inputs(graphs: Sequence[Graph], tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    """A new graph input for each of `tensors`, by the name of the tensor that it replaces."""
    names = NameGenerator(
        name for graph in graphs for name in (*graph.tensors, *collect_subgraph_names(graph))
    )
    return {t.name: Tensor(names.generate_name(f"{t.name}_input"), t.shape, t.dtype) for t in tensors}


def split_graph(graph: Graph, split_inputs: dict[str, Tensor]) -> Graph:
    """`graph` with each tensor named in `split_inputs` as an output, whose readers read the new input."""
    replacements = {graph.tensors[name]: tensor for name, tensor in split_inputs.items()}
    return replace(
        graph,
        inputs=(*graph.inputs, *split_inputs.values()),
        outputs=tuple(dict.fromkeys([*graph.outputs, *replacements])),
        nodes=tuple(node.replace_inputs(replacements) for node in graph.nodes),
        steps=(),
    )


def is_single_sum(graph: Graph, tensor: Tensor) -> bool:
    """Whether `tensor` is one sum over inputs and constants, whose error is relative to its terms."""
    node = graph.producers.get(tensor)
    return bool(
        node and "sum" in find_float_primitives(node) and not any(t in graph.producers for t in node.operands)
    )
