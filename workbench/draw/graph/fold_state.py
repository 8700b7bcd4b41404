"""Tracks which folds of a graph are open.

The least recently opened folds close automatically, which bounds the time that the layout takes."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice

from workbench.draw.graph.folds import Fold, FoldTree
from workbench.draw.graph.subgraph import VisibleSubgraph, sort_for_display
from workbench.graph.ir import Graph, Node
from workbench.support.errors import WorkbenchError
from workbench.support.formatting import format_suggestion

MAX_UNFOLDED_NODES = 100  # a larger graph is initially folded
_INITIAL_BOXES = 40  # in the first picture of a graph or a change
_MAX_BOXES = 110


class FoldState:
    def __init__(self, graph: Graph, marks: Mapping[str, str] | None = None) -> None:
        self.graph = graph
        self.tree = FoldTree(graph, sort_for_display(graph), marks)
        self.open_folds: dict[Fold, None] = {}  # ordered from least to most recently opened
        fold: Fold | None = self.tree.root
        while fold:  # open any fold that contains most of the graph, since one box is uninformative
            self.open_folds[fold] = None
            child_folds = (child for child in self.tree.get_children(fold) if isinstance(child, Fold))
            fold = next(
                (
                    candidate
                    for candidate in child_folds
                    if 2 * len(candidate.members) > len(graph.nodes) and not marks
                ),
                None,
            )
            if fold and len(self.list_visible_nodes()) + len(self.tree.get_children(fold)) > _INITIAL_BOXES:
                break

    def list_visible_nodes(self, fold: Fold | None = None) -> list[Node]:
        """Return the visible nodes and closed folds in topological order."""
        children = self.tree.get_children(fold or self.tree.root)
        visible: list[Node] = []
        for child in children:
            if isinstance(child, Fold) and child in self.open_folds:
                visible += self.list_visible_nodes(child)
            else:
                visible.append(child)
        return visible

    def iterate_enclosing_folds(self, node: Node) -> Iterator[Fold]:
        """Yield the folds that contain `node`, which may itself be a fold, outermost first."""
        fold: Fold | None = self.tree.root
        first_member = node.members[0] if isinstance(node, Fold) else node
        while fold and fold is not node:
            yield fold
            fold = next(
                (
                    child
                    for child in self.tree.get_children(fold)
                    if isinstance(child, Fold) and first_member in child.member_set
                ),
                None,
            )

    def find_fold(self, name: str) -> Fold:
        """Return the first visible fold, open or closed, whose name or title is `name`."""
        folds = [
            child
            for fold in self.open_folds
            for child in self.tree.get_children(fold)
            if isinstance(child, Fold)
        ]
        for fold in folds:
            if name in (fold.name, fold.op):
                return fold
        raise WorkbenchError(
            f"The picture has no fold {name!r}. {format_suggestion(name, (fold.op for fold in folds))}"
        )

    def reveal_node(self, node: Node) -> None:
        """Open the folds that contain `node`, and `node` itself if it is a fold."""
        path = [*self.iterate_enclosing_folds(node), *([node] if isinstance(node, Fold) else [])]
        for fold in reversed(path):
            self.open_folds[fold] = self.open_folds.pop(fold, None)
        while (
            len(self.list_visible_nodes()) > _MAX_BOXES
            and (oldest := next(iter(self.open_folds))) not in path
        ):
            self.close_fold(oldest)

    def reveal_nodes(self, nodes: Iterable[Node], max_boxes: int = _INITIAL_BOXES) -> None:
        """Reveal the first of `nodes`, and then the following ones while at most `max_boxes` boxes are visible."""
        max_boxes = min(max_boxes, _MAX_BOXES)
        for index, node in enumerate(islice(nodes, _MAX_BOXES)):
            closed = [fold for fold in self.iterate_enclosing_folds(node) if fold not in self.open_folds]
            if not closed:
                continue
            added_count = sum(len(self.tree.get_children(fold)) - 1 for fold in closed)
            if index and len(self.list_visible_nodes()) + added_count > max_boxes:
                return
            self.reveal_node(node)

    def close_fold(self, fold: Fold) -> None:
        if fold in self.open_folds:
            del self.open_folds[fold]
            for child in self.tree.get_children(fold):
                if isinstance(child, Fold):
                    self.close_fold(child)

    def build_subgraph(self) -> VisibleSubgraph:
        nodes = tuple(self.list_visible_nodes())
        open_folds = {
            fold: self.tree.get_children(fold) for fold in self.open_folds if fold is not self.tree.root
        }
        return VisibleSubgraph(replace(self.graph, nodes=nodes), nodes, open_folds=open_folds)
