"""Selects the subgraph to draw: all of a small graph, or a neighborhood in a large one.

Layout time is superlinear in the number of nodes and in the total edge length, so both are capped."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from workbench.draw.graph.folds import Fold, get_members
from workbench.graph.algorithms import sort_topologically
from workbench.graph.ir import Graph, Node, Tensor

MAX_COMPLETE_NODES = 300  # only a neighborhood of a larger graph is drawn
NEIGHBORHOOD_NODE_COUNT = 100
PREVIEW_NODE_COUNT = 16  # nodes in a picture that cannot be scrolled
_MAX_TOTAL_SPAN = 1500  # Graphviz ranks crossed, summed over all edges


def sort_for_display(graph: Graph) -> tuple[Node, ...]:
    """Return a topological order that puts each node just before its first consumer, which keeps edges short."""
    return sort_topologically(reversed(graph.nodes))


def find_neighbors(graph: Graph, node: Node) -> list[Node]:
    producers = [graph.producers[tensor] for tensor in node.operands if tensor in graph.producers]
    return producers + [consumer for tensor in node.outputs for consumer in graph.consumers.get(tensor, ())]


@dataclass(frozen=True)
class VisibleSubgraph:
    graph: Graph
    nodes: tuple[Node, ...]  # in topological order
    keep_all_edges: bool = False  # draw every edge, regardless of the layout time
    open_folds: Mapping[Fold, Sequence[Node]] = field(default_factory=dict)  # with their children

    @property
    def is_complete(self) -> bool:
        return len(self.nodes) == len(self.graph.nodes)

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(node.name for node in self.nodes)

    @cached_property
    def representatives(self) -> Mapping[str, Node]:
        """Maps the name of each node, visible or folded, to the node or fold that is drawn for it."""
        return {node.name: visible for visible in self.nodes for node in get_members(visible)}

    @cached_property
    def longest_path(self) -> list[Node | Tensor]:
        """The longest path, including the graph input and output at its ends if any. It is drawn straight."""
        depths: dict[Node | Tensor, int] = {}
        previous: dict[Node | Tensor, Node | Tensor] = {}
        outputs = set(self.graph.outputs)
        for node in self.nodes:
            producers = [
                self.graph.producers.get(tensor, tensor) for tensor in node.operands if not tensor.is_constant
            ]
            if producers:
                previous[node] = max(producers, key=lambda producer: depths.get(producer, 0))
            depths[node] = 1 + max((depths.get(producer, 0) for producer in producers), default=0)
            for tensor in node.outputs:
                if tensor in outputs:
                    previous[tensor], depths[tensor] = node, depths[node] + 1
        path = [max(depths, key=depths.__getitem__)] if depths else []
        while path and path[-1] in previous:
            path.append(previous[path[-1]])
        return path[::-1]

    @cached_property
    def edges(self) -> frozenset[tuple[Tensor, Node]]:
        """The (tensor, consumer) pairs to draw as arrows: the shortest ones that fit in `_MAX_TOTAL_SPAN`."""
        edges = [(tensor, node) for node in self.nodes for tensor in node.operands if not tensor.is_constant]
        pairs = [(self.graph.producers.get(tensor, tensor), node) for tensor, node in edges]
        depths = _compute_depths(pairs)
        heights = _compute_depths((head, tail) for tail, head in reversed(pairs))
        spans = [min(depths[head] - depths[tail], heights[tail] - heights[head]) for tail, head in pairs]
        selected, total_span = set(), 0
        for span, edge in sorted(zip(spans, edges), key=lambda entry: entry[0]):
            if (total_span := total_span + span) <= _MAX_TOTAL_SPAN or self.keep_all_edges:
                selected.add(edge)
        return frozenset(selected)


def _compute_depths(pairs: Iterable[tuple[object, object]]) -> dict[object, int]:
    lengths: dict[object, int] = {}
    for tail, head in pairs:
        lengths[head] = max(lengths.get(head, 0), lengths.setdefault(tail, 0) + 1)
    return lengths


def _find_constant_nodes(order: Sequence[Node]) -> list[Node]:
    """Return the nodes that depend only on constants."""
    nodes: list[Node] = []
    constant_tensors: set[Tensor] = set()
    for node in order:
        if all(tensor.is_constant or tensor in constant_tensors for tensor in node.operands):
            nodes.append(node)
            constant_tensors.update(node.outputs)
    return nodes


def select_subgraph(graph: Graph, around: Sequence[Node] = (), size: int | None = None) -> VisibleSubgraph:
    """Select about `size` nodes: `around`, their neighbors, and the nodes near `around[0]` in display order."""
    if len(graph.nodes) <= (size or MAX_COMPLETE_NODES):
        return VisibleSubgraph(graph, graph.nodes)
    size = size or NEIGHBORHOOD_NODE_COUNT
    order = sort_for_display(graph)
    center = order.index(around[0]) if around else 0
    start = max(0, min(center - size // 2, len(order) - size))
    neighborhood = dict.fromkeys(
        [*around, *(other for node in around for other in find_neighbors(graph, node))]
    )
    selected = {*order[start : start + size], *list(neighborhood)[:size]}
    # A node that computes a weight would be disconnected in the picture if no consumer of it were visible.
    for node in reversed(_find_constant_nodes(order)):
        consumers = [consumer for tensor in node.outputs for consumer in graph.consumers.get(tensor, ())]
        if (
            node not in neighborhood
            and consumers
            and selected.isdisjoint(consumers)
            and len(selected) > size // 2
        ):
            selected.discard(node)
    return VisibleSubgraph(graph, tuple(node for node in order if node in selected))
