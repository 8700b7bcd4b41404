"""Tracks the subgraph that a canvas displays: a folded graph, or a neighbourhood of an unfolded one."""

from collections.abc import Iterable, Sequence

from workbench.draw.core.markup import make_key
from workbench.draw.graph.diagrams import make_node_key
from workbench.draw.graph.fold_state import FoldState
from workbench.draw.graph.folds import Fold
from workbench.draw.graph.subgraph import VisibleSubgraph, select_subgraph
from workbench.graph.ir import Graph, Node


class GraphPane:
    """The visible subgraph of `graph`. With no `fold_state`, about `node_count` nodes near `focus_nodes`."""

    def __init__(
        self,
        graph: Graph,
        fold_state: FoldState | None,
        focus_nodes: Sequence[Node] = (),
        node_count: int | None = None,
    ) -> None:
        self.graph, self.fold_state, self._node_count = graph, fold_state, node_count
        self.visible_subgraph: VisibleSubgraph = (
            fold_state.build_subgraph() if fold_state else select_subgraph(graph, focus_nodes, node_count)
        )

    def reveal_nodes(self, nodes: Sequence[Node], recenter: bool = False) -> bool:
        """Make `nodes[0]` visible, and as many other `nodes` as fit. Return whether the subgraph changed."""
        previous = self.visible_subgraph
        if self.fold_state and any(node.name not in previous.names for node in nodes):
            self.fold_state.reveal_nodes(nodes, 2 * len(previous.nodes) + len(nodes))
            self.visible_subgraph = self.fold_state.build_subgraph()
        elif not self.fold_state and nodes and (recenter or nodes[0].name not in previous.names):
            self.visible_subgraph = select_subgraph(self.graph, nodes, self._node_count)
        return self.visible_subgraph.nodes != previous.nodes

    def set_fold_open(self, fold: Fold, is_open: bool) -> str:
        """Open or close `fold`, and return its new element key."""
        assert self.fold_state is not None
        (self.fold_state.reveal_node if is_open else self.fold_state.close_fold)(fold)
        self.visible_subgraph = self.fold_state.build_subgraph()
        return make_key("frame" if is_open else "fold", fold.name)

    def get_element_keys(self, names: Iterable[str]) -> list[str]:
        """Return the keys of the nodes in `names`, or of the closed folds that contain them."""
        representatives = self.visible_subgraph.representatives
        visible_nodes = dict.fromkeys(representatives[name] for name in names if name in representatives)
        return [make_node_key(node) for node in visible_nodes]
