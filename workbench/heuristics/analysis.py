"""Static analysis of valid `.mlgo` files: problems in one file, and disagreements between two.

A leaf is reported as unreachable, or two trees as equivalent, only with a proof over all shapes of positive
sizes."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from workbench.heuristics import compute_library
from workbench.heuristics.collection import Heuristics
from workbench.heuristics.features import Shape, validate_shapes
from workbench.heuristics.leaves import GemmType, Value
from workbench.heuristics.reachability import iterate_reachable_nodes, solve_path
from workbench.heuristics.tree import MAX_PATH, Branch, Key, Tree
from workbench.support.errors import WorkbenchError


class Finding(NamedTuple):
    """`problem` is unreachable, undecided, too-deep, idle, or in a GPU file target, ignored, rejected or assertion."""

    problem: str
    key: Key
    node: int
    line: int | None
    message: str

    def __str__(self) -> str:
        return f"{f'line {self.line}, ' if self.line else ''}{self.key}: {self.message}"


class Disagreement(NamedTuple):
    """The values of two files for a shape, and their leaf ids. Both are None for a file that lacks the tree.

    `shape` is None if no shape was found for these leaves and none was ruled out."""

    key: Key
    shape: Shape | None
    first: Value | None
    second: Value | None
    first_leaf: int | None
    second_leaf: int | None


def findings(heuristics: Heuristics) -> list[Finding]:
    """Report unreachable leaves, redundant branches, and what Arm's GPU kernels would ignore or reject."""
    results = []
    for tree in heuristics.trees:
        shapes = example_shapes(tree)
        problems = [*_find_unreachable_leaves(tree, shapes), *_find_redundant_branches(tree, shapes)]
        if heuristics.ip_type == "gpu":
            problems += _find_gpu_problems(tree)
        for node, problem, message in sorted(problems):
            results.append(Finding(problem, tree.key, node, tree.lines.get(node), message))
    return results


def example_shapes(tree: Tree) -> dict[int, Shape | None]:
    """A shape that passes through each node. Unreachable nodes are absent, and undecided ones have None."""
    return {node: feasible_set.shape for node, feasible_set in iterate_reachable_nodes(tree)}


def example_shape(tree: Tree, node: int) -> Shape:
    """A shape that passes through one node. Only the path to `node` is searched."""
    parents = {
        child: (parent, branch)
        for parent, branch in tree.nodes.items()
        if isinstance(branch, Branch)
        for child in (branch.if_true, branch.if_false)
    }
    tree.get_node(node)
    path, descendant = [], node
    while descendant in parents:
        parent, branch = parents[descendant]
        path.append((branch, branch.if_true == descendant))
        descendant = parent
    if (feasible_set := solve_path(path)) is None:
        raise WorkbenchError(f"No shape reaches node {node}. Change a threshold above it.")
    if feasible_set.shape is None:
        raise WorkbenchError(
            f"No shape was found for node {node}, but there may be one. Query a likely shape."
        )
    return feasible_set.shape


def _find_unreachable_leaves(tree: Tree, shapes: dict[int, Shape | None]) -> Iterator[tuple[int, str, str]]:
    leaves = tree.leaves
    for node, depth in tree.walk_nodes():
        if node not in leaves:
            continue
        if node not in shapes:
            yield node, "unreachable", f"No shape reaches leaf {node}."
        elif shapes[node] is None:
            yield node, "undecided", f"No shape was found for leaf {node}, but there may be one."
        elif depth > MAX_PATH:
            yield (
                node,
                "too-deep",
                f"Leaf {node} is under more than {MAX_PATH:,} branches, so its queries fail.",
            )


def _find_redundant_branches(tree: Tree, shapes: dict[int, Shape | None]) -> Iterator[tuple[int, str, str]]:
    # Value numbering: subtrees share a class if they are equal after redundant branches are removed.
    class_ids: dict[Hashable, int] = {}
    node_classes: dict[int, int] = {}
    for node_id in reversed(shapes):
        node = tree.nodes[node_id]
        if not isinstance(node, Branch):
            node_classes[node_id] = class_ids.setdefault(node, len(class_ids))
            continue
        child_classes = [node_classes[child] for child in (node.if_true, node.if_false) if child in shapes]
        if len(set(child_classes)) != 1:
            node_classes[node_id] = class_ids.setdefault((str(node), *child_classes), len(class_ids))
            continue
        node_classes[node_id] = child_classes[0]
        constant_outcome = "true" if node.if_true in shapes else "false"
        reason = (
            "both subtrees return the same values"
            if len(child_classes) == 2
            else f"it is always {constant_outcome} here"
        )
        yield node_id, "idle", f"Branch {node_id} ({node}) decides nothing: {reason}."


def _find_gpu_problems(tree: Tree) -> Iterator[tuple[int, str, str]]:
    if reason := compute_library.explain_unknown_target(tree.key.target):
        yield 0, "target", reason
    if reason := compute_library.explain_unqueried_kind(tree.key):
        yield 0, "ignored", f"{reason} This tree has no effect."
    for node, value in tree.leaves.items():
        reason = compute_library.gpu_objection(value, tree.key.dtype)
        if reason and isinstance(value, GemmType):
            yield node, "ignored", f"Arm ignores leaf {node} and uses its built-in rules: {reason}."
        elif reason:
            yield node, "rejected", f"Arm's kernels would reject leaf {node}: {reason}."
        if compute_library.fails_assertion(value):
            yield node, "assertion", f"Leaf {node} has v0 = 0, which fails an assertion in Arm's code. Use 1."


def disagreements(
    first: Heuristics, second: Heuristics, shapes: ArrayLike | None = None
) -> list[Disagreement]:
    """Find shapes for which `first` and `second` differ: one for each pair of leaves, or those among `shapes`.

    `shapes` has rows of (m, n, k) or (m, n, k, b). A tree that only one file has is reported once."""
    sizes = None if shapes is None else validate_shapes(shapes)
    results = []
    for key in [*first.keys, *(key for key in second.keys if first.find(*key) is None)]:
        first_tree, second_tree = first.find(*key), second.find(*key)
        if first_tree is None or second_tree is None:
            shape = Shape(1, 1, 1, 1)
            decisions = [tree and tree.decide(*shape) for tree in (first_tree, second_tree)]
            values = [decision.value if decision else None for decision in decisions]
            leaves = [decision.leaf if decision else None for decision in decisions]
            results.append(Disagreement(key, shape, values[0], values[1], leaves[0], leaves[1]))
        elif first_tree.nodes != second_tree.nodes:
            first_leaves, second_leaves = first_tree.leaves, second_tree.leaves
            for example, first_leaf, second_leaf in _iterate_leaf_pairs(first_tree, second_tree, sizes):
                if first_leaves[first_leaf] != second_leaves[second_leaf]:
                    results.append(
                        Disagreement(
                            key,
                            example,
                            first_leaves[first_leaf],
                            second_leaves[second_leaf],
                            first_leaf,
                            second_leaf,
                        )
                    )
    return results


def _iterate_leaf_pairs(
    first_tree: Tree, second_tree: Tree, sizes: np.ndarray | None
) -> Iterator[tuple[Shape | None, int, int]]:
    """Yield shapes with their leaf in each tree: the rows of `sizes`, or one for each feasible pair of leaves."""
    if sizes is not None:
        leaves = first_tree.leaf_ids(*sizes.T).tolist(), second_tree.leaf_ids(*sizes.T).tolist()
        yield from zip(map(Shape._make, sizes.tolist()), *leaves)
        return
    for first_leaf, feasible_set in iterate_reachable_nodes(first_tree):
        if not isinstance(first_tree.nodes[first_leaf], Branch):
            for second_leaf, overlap in iterate_reachable_nodes(second_tree, feasible_set):
                if not isinstance(second_tree.nodes[second_leaf], Branch):
                    yield overlap.shape, first_leaf, second_leaf
