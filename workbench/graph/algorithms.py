"""Algorithms over the nodes of a graph: topological sorting, liveness, peak memory and grouping."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from workbench.graph.ir import Graph, Node, Tensor


def sort_topologically(nodes: Iterable[Node]) -> tuple[Node, ...]:
    """Return `nodes` with each after the producers of its operands, and otherwise in their original order."""
    nodes = list(nodes)
    producers = {tensor: node for node in nodes for tensor in node.outputs}
    sorted_nodes: dict[Node, None] = {}
    stack = [(node, False) for node in reversed(nodes)]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            sorted_nodes[node] = None
        elif node not in sorted_nodes:
            stack.append((node, True))
            stack += [(producers[tensor], False) for tensor in reversed(node.operands) if tensor in producers]
    return tuple(sorted_nodes)


def find_live_nodes(nodes: Sequence[Node], outputs: Iterable[Tensor]) -> tuple[Node, ...]:
    """Return the `nodes` on which `outputs` depend. `nodes` must be in topological order."""
    live_tensors, live_nodes = set(outputs), []
    for node in reversed(nodes):
        if not live_tensors.isdisjoint(node.outputs):
            live_nodes.append(node)
            live_tensors.update(node.operands)
    return tuple(reversed(live_nodes))


def compute_peak_bytes(graph: Graph) -> int:
    """Return the peak size of the computed tensors, if each is materialized and freed after its last consumer."""
    live_tensors = {tensor for tensor in graph.outputs if tensor in graph.producers}
    peak_bytes = live_bytes = sum(tensor.nbytes for tensor in live_tensors)
    for node in reversed(graph.nodes):
        newly_live = {
            tensor
            for tensor in node.operands + node.outputs
            if tensor in graph.producers and tensor not in live_tensors
        }
        live_tensors |= newly_live
        live_bytes += sum(tensor.nbytes for tensor in newly_live)
        peak_bytes = max(peak_bytes, live_bytes)
        live_bytes -= sum(tensor.nbytes for tensor in node.outputs)
    return peak_bytes


def group_opaque_nodes(nodes: Iterable[Node]) -> list[tuple[Node, ...]]:
    """Return one group for each run of consecutive opaque `nodes`, and one for each other node."""
    groups: list[tuple[Node, ...]] = []
    for is_opaque, group in groupby(nodes, lambda node: node.is_opaque):
        run = tuple(group)
        groups += [run] if is_opaque else [(node,) for node in run]
    return groups


def collect_subgraph_names(graph: Graph) -> set[str]:
    """Return the names defined in the subgraphs of opaque nodes. No outer tensor may use one of them."""
    protos = [node.proto for node in graph.nodes if node.proto]
    if not protos:
        return set()
    from workbench.graph.protobuf import find_inner_names

    return {name for proto in protos for name in find_inner_names(proto)}
