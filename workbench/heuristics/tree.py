"""A decision tree: numbered branches and leaves under the root, node 0.

A tree is immutable and validated on construction, so every tree can be queried and serialized."""

import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache, partial
from numbers import Real
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench.heuristics.features import FEATURES, Floats, feature_values, format_float32
from workbench.heuristics.leaves import KINDS, Value, validate_choice, validate_integer, validate_leaf
from workbench.support.errors import WorkbenchError
from workbench.support.formatting import format_names
from workbench.support.rendering import render_subject

MAX_NODES = 100_000
TOO_MANY_NODES = f"A tree may have {MAX_NODES:,} nodes. Prune this one."
# Arm's depth limit of 1,000 counts from zero.
MAX_PATH = 1001
MAX_THRESHOLD = float(np.finfo(np.float32).max)
TOLERANCE = np.float32(0.0001)
DTYPES = ("f16", "f32", "qasymm8")
METRICS = ("best-performance", "best-memory-usage")
BEHAVIORS = ("static", "dynamic")
OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    "==": lambda value, threshold: abs(value - threshold) < TOLERANCE,
    ">=": operator.ge,
    ">": operator.gt,
}
_INVALID_NAME = re.compile(r"^[0-9. ]|[,\[\]]|(^| )(#|//)| $|^$")


class Key(NamedTuple):
    """The lookup key of a tree: heuristic type, target and data type."""

    kind: str
    target: str
    dtype: str

    def __str__(self) -> str:
        return f"{self.kind} for {self.target} {self.dtype}"


class Branch(NamedTuple):
    """The condition `feature operator threshold`, and the ids of the two children."""

    feature: str
    operator: str
    threshold: float
    if_true: int
    if_false: int

    def evaluate_condition(self, values: Floats | np.float32) -> Any:
        """Whether the comparison is true, for one value of the feature or an array."""
        return OPERATORS[self.operator](values, np.float32(self.threshold))

    def __str__(self) -> str:
        return f"{self.feature} {self.operator} {format_float32(self.threshold).rstrip('.')}"


Node = Branch | Value


class Comparison(NamedTuple):
    """One branch on a query's path, with the feature's value and the condition's outcome."""

    node: int
    branch: Branch
    value: float
    outcome: bool


class Decision(NamedTuple):
    """The result of a query: the leaf's value and id, and the comparisons on the path to it."""

    key: Key
    value: Value
    leaf: int
    path: tuple[Comparison, ...]


class NodeError(WorkbenchError):
    """An error at `node`, which a parser can trace to its line. The cause may instead be at `related`."""

    def __init__(self, message: str, node: int | None = None, related: int | None = None) -> None:
        super().__init__(message)
        self.node, self.related = node, related


@dataclass(frozen=True, repr=False)
class Tree:
    """`nodes` maps ids to branches and leaf values. The fields after it are the rest of the table entry.

    `lines` maps node ids to their line numbers in the source file."""

    key: Key
    nodes: Mapping[int, Node]
    id: int = 0
    cores: int = 1
    metric: str = METRICS[0]
    behaviour: str = BEHAVIORS[0]
    variables: tuple[str, ...] = ("m", "n", "k", "b")
    lines: Mapping[int, int] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        set_field = partial(object.__setattr__, self)
        set_field("key", validate_key(*self.key))
        set_field("id", validate_integer("A tree's id", self.id))
        set_field("cores", validate_integer("The core count", self.cores))
        set_field("variables", tuple(validate_name("a variable", name) for name in self.variables))
        validate_choice("a metric", self.metric, METRICS)
        validate_choice("a behaviour", self.behaviour, BEHAVIORS)
        set_field("nodes", MappingProxyType(_validate_nodes(self.key.kind, self.nodes)))
        _check_links(self.nodes)

    def __repr__(self) -> str:
        return f"<Tree {self.id}: {self.key}, {len(self.leaves):,} leaves, depth {self.depth:,}>"

    def _repr_svg_(self) -> str:
        return render_subject(self)

    def __hash__(self) -> int:
        return hash((self.key, len(self.nodes)))

    def __reduce__(self) -> tuple[Any, ...]:
        # A read-only view of a dict cannot be pickled.
        other_fields = [getattr(self, member.name) for member in fields(self)[2:]]
        return Tree, (self.key, dict(self.nodes), *other_fields)

    @property
    def leaves(self) -> dict[int, Value]:
        return {node_id: node for node_id, node in self.nodes.items() if not isinstance(node, Branch)}

    @property
    def depth(self) -> int:
        """The maximum number of branches on a path."""
        return max(depth for _, depth in self.walk_nodes())

    def walk_nodes(self, root: int = 0) -> Iterator[tuple[int, int]]:
        """Yield the (id, depth) of the nodes under `root` in preorder, the true child first."""
        stack = [(root, 0)]
        while stack:
            node_id, depth = stack.pop()
            yield node_id, depth
            if isinstance(node := self.nodes[node_id], Branch):
                stack += (node.if_false, depth + 1), (node.if_true, depth + 1)

    def decide(self, m: int, n: int, k: int, b: int = 1) -> Decision:
        """Follow one shape from the root to its leaf."""
        values = feature_values(m, n, k, b)
        if values["m"].ndim:
            raise WorkbenchError("m, n, k and b must be scalars. Use query_many for arrays of sizes.")
        node_id = 0
        path: list[Comparison] = []
        while isinstance(node := self.nodes[node_id], Branch):
            self._check_depth(node_id, len(path))
            value = values[node.feature]
            path.append(Comparison(node_id, node, float(value), bool(node.evaluate_condition(value))))
            node_id = node.if_true if path[-1].outcome else node.if_false
        return Decision(self.key, node, node_id, tuple(path))

    def leaf_ids(self, m: ArrayLike, n: ArrayLike, k: ArrayLike, b: ArrayLike = 1) -> NDArray[np.int32]:
        """The leaf that each shape reaches, for arrays of sizes that broadcast together."""
        values = feature_values(m, n, k, b)
        columns = {name: column.ravel() for name, column in values.items()}
        leaf_ids = np.empty(values["m"].size, np.int32)
        stack = [(0, 0, np.arange(leaf_ids.size))]
        while stack:
            node_id, depth, rows = stack.pop()
            node = self.nodes[node_id]
            if not isinstance(node, Branch):
                leaf_ids[rows] = node_id
            elif rows.size:
                self._check_depth(node_id, depth)
                outcomes = node.evaluate_condition(columns[node.feature].take(rows))
                stack.append((node.if_true, depth + 1, rows.compress(outcomes)))
                stack.append((node.if_false, depth + 1, rows.compress(~outcomes)))
        return leaf_ids.reshape(values["m"].shape)

    def get_leaf_values(self, leaf_ids: NDArray[np.int32]) -> NDArray[np.object_]:
        """Return the value of each leaf in `leaf_ids`, in an array of the same shape."""
        leaves = self.leaves
        ids = np.array(sorted(leaves), np.int32)
        values = np.fromiter((leaves[leaf] for leaf in ids.tolist()), object)
        flat_ids = leaf_ids.ravel()
        if ids[-1] < 10 * MAX_NODES:
            # Ids are nearly always dense, and a lookup table is several times faster than a search.
            indices = np.searchsorted(ids, np.arange(ids[-1] + 1))[flat_ids]
        else:
            indices = np.searchsorted(ids, flat_ids)
        return values[indices].reshape(leaf_ids.shape)

    def with_threshold(self, node: int, threshold: float) -> "Tree":
        """Return a copy in which the branch `node` compares with `threshold`."""
        branch = self.get_node(node)
        if not isinstance(branch, Branch):
            raise WorkbenchError(f"Node {node} is a leaf, so it has no threshold. Use with_leaf.")
        return replace(self, nodes={**self.nodes, node: branch._replace(threshold=threshold)})

    def with_leaf(self, node: int, value: object) -> "Tree":
        """Return a copy in which the leaf `node` has `value`. A dict changes only the fields that it names."""
        leaf = self.get_node(node)
        if isinstance(leaf, Branch):
            raise WorkbenchError(f"Node {node} is a branch, so it has no value. Use with_threshold.")
        if isinstance(value, Mapping) and isinstance(leaf, tuple):
            value = {**leaf._asdict(), **value}
        return replace(self, nodes={**self.nodes, node: validate_leaf(self.key.kind, value)})

    def get_node(self, node: int) -> Node:
        """Return the branch or leaf with the id `node`, or raise an error that lists the valid ids."""
        if node not in self.nodes:
            raise WorkbenchError(
                f"The tree of {self.key} has no node {node!r}. It has {format_names(self.nodes)}."
            )
        return self.nodes[node]

    def _check_depth(self, node: int, depth: int) -> None:
        if depth >= MAX_PATH:
            location = f"line {self.lines[node]}: " if node in self.lines else ""
            raise WorkbenchError(
                f"{location}The query of {self.key} is too deep at node {node}: "
                f"a path may have {MAX_PATH:,} branches. Rebalance the tree."
            )


def validate_name(description: str, name: object) -> str:
    """Return `name` if it can be serialized as one text token. `description` names it in the error."""
    if not isinstance(name, str) or not name.isprintable() or _INVALID_NAME.search(name):
        raise WorkbenchError(
            f"{name!r} cannot name {description}. Start with a letter, and use no commas, brackets or comment signs."
        )
    return name


def validate_key(kind: str, target: str, dtype: str) -> Key:
    return Key(
        validate_choice("a heuristic type", kind, KINDS),
        validate_name("a target", target),
        validate_choice("a data type", dtype, DTYPES),
    )


def _validate_branch(branch: Branch) -> Branch:
    feature, operator_name, threshold, if_true, if_false = branch
    if not isinstance(threshold, (float, Real)) or not 0 <= threshold <= MAX_THRESHOLD:
        raise WorkbenchError(
            f"A threshold must be a number from 0 to {MAX_THRESHOLD:.2g}, got {threshold!r}."
        )
    return Branch(
        validate_choice("a feature", feature, FEATURES),
        validate_choice("an operator", operator_name, OPERATORS),
        abs(float(np.float32(threshold))),  # -0.0 would be written with a sign
        validate_integer("A child's id", if_true),
        validate_integer("A child's id", if_false),
    )


def _validate_nodes(kind: str, nodes: Mapping[int, Node]) -> dict[int, Node]:
    if len(nodes) > MAX_NODES:
        raise NodeError(TOO_MANY_NODES)
    # Large trees repeat a few leaves many times.
    validate_cached = cache(partial(validate_leaf, kind))
    validated: dict[int, Node] = {}
    for node_id, node in nodes.items():
        try:
            if isinstance(node, Branch):
                node = _validate_branch(node)
            else:
                node = validate_cached(node) if isinstance(node, (tuple, str)) else validate_leaf(kind, node)
            validated[validate_integer("Its id", node_id)] = node
        except WorkbenchError as error:
            raise NodeError(f"Node {node_id}: {error}", node_id) from None
    return validated


def _check_links(nodes: Mapping[int, Node]) -> None:
    """Raise NodeError unless exactly one path leads from node 0 to each of `nodes`."""
    if not nodes:
        raise NodeError("The tree is empty. Give it at least a leaf with id 0.")
    if 0 not in nodes:
        raise NodeError("The tree has no root. Give its first node the id 0.", related=_find_orphan(nodes))
    parents: dict[int, int | None] = {0: None}
    stack = [0]
    while stack:
        parent = stack.pop()
        if not isinstance(node := nodes[parent], Branch):
            continue
        for child in node.if_true, node.if_false:
            if child not in nodes:
                orphan = _find_orphan(nodes)
                hint = (
                    "Add it."
                    if orphan is None
                    else f"Fix that id, or that of node {orphan}, which has no parent."
                )
                raise NodeError(
                    f"Branch {parent} leads to node {child}, which is missing. {hint}", parent, orphan
                )
            if child in parents:
                other_parent = None if parents[child] == parent else parents[child]
                origin = "" if other_parent is None else f" from node {other_parent}"
                raise NodeError(
                    f"Branch {parent} leads to node {child}, which is reached already{origin}. "
                    "A tree has no cycles and no node with two parents: use a new node.",
                    parent,
                    other_parent,
                )
            parents[child] = parent
            stack.append(child)
    if len(parents) < len(nodes):
        unconnected = next(node_id for node_id in nodes if node_id not in parents)
        raise NodeError(
            f"Node {unconnected} is not connected to the root. Link it or remove it.", unconnected
        )


def _find_orphan(nodes: Mapping[int, Node]) -> int | None:
    """The first node other than 0 that no branch refers to."""
    branches = [node for node in nodes.values() if isinstance(node, Branch)]
    children = {0, *(child for branch in branches for child in (branch.if_true, branch.if_false))}
    return next((node_id for node_id in nodes if node_id not in children), None)
