"""Precomputes what drawing a decision tree requires, and selects the visible nodes of a large tree.

With this index, the cost of drawing a query is proportional to its path length, not to the size of the tree."""

from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.draw.core import palette
from workbench.heuristics import Branch, GemmType, Shape, Tree, Value, feature_values
from workbench.heuristics.features import MAX_SIZE

MAX_LEVELS = 18  # levels drawn: enough for a balanced tree of 100,000 nodes
MAX_UNFOLDED_LEAVES = 16  # a tree with this many leaves or fewer is not folded
_OPEN_ROOT_BRANCHES = 5  # branches near the root that stay open in a larger one
_LEVELS_BELOW_FOCUS = 3
_DEFAULT_LIMITS = Shape(4096, 4096, 4096, 64)


class LeafFill(NamedTuple):
    color: str
    opacity: float


# At low opacity, SKY is too similar to BLUE.
_COLORS = [*(color for color in palette.SERIES if color != palette.SKY), palette.GRAY]
# When the colors run out, fills also differ in opacity. The leaf ids always distinguish leaves.
_FILLS = [LeafFill(color, opacity) for opacity in (0.4, 0.17, 0.62) for color in _COLORS]


class TreeFoldState(NamedTuple):
    """The topmost visible node, and the branches whose children are drawn."""

    top: int
    open_branches: frozenset[int]


class TreeIndex:
    """Each node's parent, depth and range of leaves, and a fill for each distinct leaf value.

    Values keep the fills that they had in `previous`, so that an edit recolors only the leaves that it changed."""

    def __init__(self, tree: Tree, previous: "TreeIndex | None" = None) -> None:
        self.tree = tree
        self.depths = dict(tree.walk_nodes())
        self.depth = max(self.depths.values())
        self.parents: dict[int, int] = {}
        # Leaves are ranked from left to right, so the leaves of any subtree form a range.
        self.ranks: dict[int, range] = {}
        self.leaves = [node for node in self.depths if not isinstance(tree.nodes[node], Branch)]
        self.ranks.update((leaf, range(rank, rank + 1)) for rank, leaf in enumerate(self.leaves))
        self.equalities: dict[str, set[float]] = {name: set() for name in Shape._fields}
        max_thresholds = dict.fromkeys(Shape._fields, 0.0)
        feature_weights: Counter[str] = Counter()
        for node_id in reversed(self.depths):
            if isinstance(node := tree.nodes[node_id], Branch):
                self.parents[node.if_true] = self.parents[node.if_false] = node_id
                self.ranks[node_id] = range(self.ranks[node.if_true].start, self.ranks[node.if_false].stop)
                feature_weights[node.feature] += len(self.ranks[node_id])
                if node.feature in max_thresholds:
                    max_thresholds[node.feature] = max(max_thresholds[node.feature], node.threshold)
                    if node.operator == "==":
                        self.equalities[node.feature].add(node.threshold)
        self.limits = expand_limits(
            _DEFAULT_LIMITS, (1.25 * threshold for threshold in max_thresholds.values())
        )
        self.axes = _choose_map_axes(feature_weights)

        values = [self.get_leaf_value(leaf) for leaf in self.leaves]
        predefined_values = GemmType if isinstance(values[0], GemmType) else ()
        is_same_tree = previous is not None and previous.tree.key == tree.key
        self.value_indices: dict[Value, int] = (
            dict(previous.value_indices) if previous and is_same_tree else {}
        )
        for value in (*predefined_values, *values):
            self.value_indices.setdefault(value, len(self.value_indices))
        self._fill_indices = np.array([self.value_indices[value] % len(_FILLS) for value in values])
        self._ranks_by_id = np.argsort(self.leaves)
        self._sorted_ids = np.sort(np.array(self.leaves, np.int32))
        # Whether leaves differ in more than the tile's three sizes.
        self.packing_varies = len({value[3:] for value in set(values) if isinstance(value, tuple)}) > 1

    def get_leaf_value(self, leaf: int) -> Value:
        value = self.tree.nodes[leaf]
        assert not isinstance(value, Branch)
        return value

    def get_fill(self, leaf: int) -> LeafFill:
        return _FILLS[int(self._fill_indices[self.ranks[leaf].start])]

    def get_ranks(self, leaf_ids: NDArray[np.int32]) -> NDArray[np.intp]:
        return self._ranks_by_id[np.searchsorted(self._sorted_ids, leaf_ids)]

    def compute_rgba(self, ranks: NDArray[np.intp]) -> NDArray[np.uint8]:
        """Return an RGBA image of the fills of the leaves with `ranks`."""
        table = [[*bytes.fromhex(fill.color[1:]), round(255 * fill.opacity)] for fill in _FILLS]
        image: NDArray[np.uint8] = np.array(table, np.uint8)[self._fill_indices[ranks]]
        return image

    def list_ancestors(self, node: int) -> list[int]:
        """Return the branches above `node`, starting at the root."""
        ancestors = []
        while node in self.parents:
            node = self.parents[node]
            ancestors.append(node)
        return ancestors[::-1]

    def compute_fold_state(
        self,
        focus: int = 0,
        reveal: Collection[int] = (),
        overrides: Mapping[int, bool] | None = None,
        max_unfolded_leaves: int = MAX_UNFOLDED_LEAVES,
    ) -> TreeFoldState:
        """Open the paths to `focus` and to `reveal`, or every branch if there are at most `max_unfolded_leaves`
        leaves.

        `overrides` maps each branch that the user has opened or closed to that state, and takes precedence."""
        path = [*self.list_ancestors(focus), focus]
        levels_below = _LEVELS_BELOW_FOCUS if len(self.ranks[focus]) > 1 else 0
        top = path[max(0, min(len(path) + levels_below, self.depth + 1) - MAX_LEVELS)]
        requested = set(path[:-1]).union(*map(self.list_ancestors, reveal))
        requested.update(
            self._list_top_branches(
                max_unfolded_leaves if len(self.leaves) <= max_unfolded_leaves else _OPEN_ROOT_BRANCHES
            )
        )
        open_branches, stack = set(), [top]
        while stack:
            node_id = stack.pop()
            node = self.tree.nodes[node_id]
            is_within_depth = self.depths[node_id] - self.depths[top] < MAX_LEVELS - 1
            if (
                isinstance(node, Branch)
                and is_within_depth
                and (overrides or {}).get(node_id, node_id in requested)
            ):
                open_branches.add(node_id)
                stack += node.if_true, node.if_false
        return TreeFoldState(top, frozenset(open_branches))

    def _list_top_branches(self, count: int) -> list[int]:
        branches: list[int] = []
        queue = deque([0])
        while queue and len(branches) < count:
            if isinstance(node := self.tree.nodes[node_id := queue.popleft()], Branch):
                branches.append(node_id)
                queue += node.if_true, node.if_false
        return branches


def _choose_map_axes(feature_weights: Mapping[str, int]) -> tuple[str, str]:
    """Return the two sizes that the tests depend on most. `feature_weights` counts the leaves under each
    feature's tests."""
    baseline = feature_values(1, 1, 1, 1)

    def compute_weight(size: str) -> int:
        perturbed = feature_values(**{**dict.fromkeys(Shape._fields, 1), size: 2})
        return sum(
            leaf_count
            for feature, leaf_count in feature_weights.items()
            if perturbed[feature] != baseline[feature]
        )

    y_name, x_name = sorted(
        sorted(Shape._fields, key=compute_weight, reverse=True)[:2], key=Shape._fields.index
    )
    return x_name, y_name


def expand_limits(limits: Shape, sizes: Iterable[float]) -> Shape:
    """Double each of `limits` until it is at least the corresponding entry of `sizes`, up to `MAX_SIZE`."""
    expanded = []
    for limit, size in zip(limits, sizes):
        while limit < min(size, MAX_SIZE):
            limit = min(2 * limit, MAX_SIZE)
        expanded.append(limit)
    return Shape(*expanded)
