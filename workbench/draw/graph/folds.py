"""Groups a large graph into a tree of folds. A fold is itself a `Node`, so a folded graph is drawn like any other.

A fold's children are computed when it is first opened, and the grouping never creates a cycle."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from itertools import accumulate, count, groupby, pairwise

from workbench.draw.graph.scopes import find_repeats, infer_scopes
from workbench.graph.algorithms import sort_topologically
from workbench.graph.ir import Graph, Node, Tensor

MAX_UNGROUPED_CHILDREN = 16  # a fold with more children groups them into nested folds
_MAX_CHILDREN = 40


@dataclass(frozen=True, eq=False, repr=False)
class Fold(Node):
    """A node that represents `members`. Its `op` is its title, and its name differs from that of every real node."""

    members: tuple[Node, ...] = ()
    depth: int = 0  # of the scope that its members share
    ungrouped_children: tuple[Node, ...] = ()  # its nodes and folds, if they differ from `members`
    period: int = 0  # children per block, if the fold is a repetition
    first_block: int = 1  # 1-based

    @cached_property
    def definition(self) -> None:
        return None

    @cached_property
    def member_set(self) -> frozenset[Node]:
        return frozenset(self.members)


def get_members(node: Node) -> Sequence[Node]:
    return node.members if isinstance(node, Fold) else (node,)


def _compute_cut_widths(children: Sequence[Node]) -> list[int]:
    """Count the tensors produced by `children` that cross a cut before each child, and after the last."""
    last_use = {tensor: index for index, child in enumerate(children) for tensor in child.operands}
    deltas = [0] * (len(children) + 2)
    for index, child in enumerate(children):
        for tensor in child.outputs:
            if tensor in last_use:
                deltas[index + 1] += 1
                deltas[last_use[tensor] + 1] -= 1
    return list(accumulate(deltas))


class FoldTree:
    """The folds of one graph. Given `marks`, by node name, runs of unmarked nodes are also folded."""

    def __init__(self, graph: Graph, order: Sequence[Node], marks: Mapping[str, str] | None = None) -> None:
        self.graph, self.marks = graph, marks
        self._fold_ids = count()
        self._scopes, self._outputs = infer_scopes(graph), set(graph.outputs)
        self._children_cache: dict[Fold, Sequence[Node]] = {}
        self.root = Fold(graph.name, "\0", (), (), {}, members=tuple(order))

    def get_children(self, fold: Fold) -> Sequence[Node]:
        """Return the nodes and folds that opening `fold` shows, in topological order."""
        if fold not in self._children_cache:
            self._children_cache[fold] = self._group_unchanged(
                self._split_into_blocks(fold) if fold.period else self._split_fold(fold)
            )
        return self._children_cache[fold]

    def _split_fold(self, fold: Fold) -> Sequence[Node]:
        children = fold.ungrouped_children or self._group_by_scope(fold)
        if len(collapsed := self._group_unchanged(children)) <= MAX_UNGROUPED_CHILDREN:
            return collapsed
        children = self._group_repeats(
            children if fold.ungrouped_children else self._group_with_weights(children)
        )
        return (
            children
            if len(self._group_unchanged(children)) <= _MAX_CHILDREN
            else self._split_into_chunks(children)
        )

    def _make_fold(self, title: str, children: Sequence[Node], **fields: int) -> Node:
        if len(children) == 1:
            return children[0]
        nodes = tuple(node for child in children for node in get_members(child))
        produced = dict.fromkeys(tensor for child in children for tensor in child.outputs if tensor.name)
        inputs = dict.fromkeys(
            tensor
            for child in children
            for tensor in child.operands
            if not tensor.is_constant and tensor not in produced
        )
        member_set, consumers = set(nodes), self.graph.consumers
        outputs = tuple(
            tensor
            for tensor in produced
            if tensor in self._outputs or not member_set.issuperset(consumers[tensor])
        )
        name, stored_children = f"\0{next(self._fold_ids)}", () if "depth" in fields else tuple(children)
        return Fold(
            title,
            name,
            tuple(inputs),
            outputs,
            {},
            members=nodes,
            ungrouped_children=stored_children,
            **fields,  # type: ignore[arg-type]
        )

    def _group_by_scope(self, fold: Fold) -> Sequence[Node]:
        """Return the members of `fold`, with one fold for each scope directly below their common scope."""
        nodes, paths, depth = fold.members, self._scopes, fold.depth
        if len(nodes) <= MAX_UNGROUPED_CHILDREN:
            return nodes
        while len(prefixes := {paths[node][depth : depth + 1] for node in nodes}) == 1 and () not in prefixes:
            depth += 1
        groups: dict[Node, Hashable] = {node: paths[node][depth : depth + 1] or node for node in nodes}
        if len(set(groups.values())) == len(nodes):
            return nodes
        # A module that is called twice would form a cycle with its neighbor, so each call becomes a fold.
        for attempt in range(4):
            if not (cycle := self._find_cycle(groups)):
                break
            for run_index, (group, run) in enumerate(groupby(nodes, dict(groups).__getitem__)):
                if group in cycle or attempt == 3:
                    groups |= dict.fromkeys(run, (attempt, run_index))
        members_by_group = defaultdict(list)
        for node in nodes:
            members_by_group[groups[node]].append(node)
        if len(members_by_group) == 1:
            return nodes
        children = [
            self._make_fold("".join(paths[members[0]][depth : depth + 1]), members, depth=depth + 1)
            for members in members_by_group.values()
        ]
        return sort_topologically(children)

    def _find_cycle(self, groups: Mapping[Node, Hashable]) -> set[Hashable]:
        sorter: TopologicalSorter[Hashable] = TopologicalSorter()
        for node, group in groups.items():
            producers = (self.graph.producers.get(tensor) for tensor in node.operands)
            sorter.add(
                group,
                *({groups[producer] for producer in producers if producer and producer in groups} - {group}),
            )
        try:
            sorter.prepare()
        except CycleError as error:
            return set(error.args[1])
        return set()

    def _group_with_weights(self, children: Sequence[Node]) -> list[Node]:
        """Fold each node with the preceding nodes that depend only on constants.

        Those nodes can differ between layers that are otherwise identical, which would hide a repetition."""
        constant_tensors: set[Tensor] = set()
        grouped, pending = list[Node](), list[Node]()
        for child in children:
            if (
                all(tensor.is_constant or tensor in constant_tensors for tensor in child.operands)
                and len(pending) < MAX_UNGROUPED_CHILDREN
            ):
                constant_tensors.update(child.outputs)
                pending.append(child)
            else:
                grouped += (
                    [*pending, child]
                    if isinstance(child, Fold)
                    else [self._make_fold(child.op, [*pending, child])]
                )
                pending = []
        return grouped + pending

    def _group_repeats(self, children: Sequence[Node]) -> list[Node]:
        # The token of a scope is the operators of all its members. That of a node with weights is its operator.
        token_nodes = (
            get_members(child) if isinstance(child, Fold) and child.depth else [child] for child in children
        )
        tokens = [tuple(node.op for node in nodes) for nodes in token_nodes]
        grouped, end = list[Node](), 0
        for run in find_repeats(
            tokens, [len(get_members(child)) for child in children], _compute_cut_widths(children)
        ):
            repeated = children[run.start : run.stop]
            stems = {re.sub(r"[._]?\d+$", "", child.op) for child in repeated}
            title = f"{run.repeat_count} × {stems.pop() if len(stems) == run.period == 1 else 'block'}"
            fold = self._make_fold(title, repeated, period=run.period)
            assert isinstance(fold, Fold)
            grouped += [
                *children[end : run.start],
                *(self._split_into_blocks(fold) if len(repeated) == len(children) else [fold]),
            ]
            end = run.stop
        return [*grouped, *children[end:]]

    def _split_into_blocks(self, fold: Fold) -> list[Node]:
        """Return one fold for each block of a repetition, or for each range of blocks if there are too many."""
        repeat_count, blocks_per_fold, blocks = len(fold.ungrouped_children) // fold.period, 1, []
        while repeat_count > _MAX_CHILDREN * blocks_per_fold:
            blocks_per_fold *= 10
        for start in range(0, repeat_count, blocks_per_fold):
            children = fold.ungrouped_children[start * fold.period : (start + blocks_per_fold) * fold.period]
            first, last = (
                fold.first_block + start,
                fold.first_block + min(start + blocks_per_fold, repeat_count) - 1,
            )
            if first == last:
                blocks.append(self._make_fold(f"block {first}", children))
            else:
                blocks.append(
                    self._make_fold(f"blocks {first}–{last}", children, period=fold.period, first_block=first)
                )
        return blocks

    def _split_into_chunks(self, children: Sequence[Node]) -> list[Node]:
        """Split `children` into folds of similar size, cutting where the fewest tensors cross."""
        widths, size = (
            _compute_cut_widths(children),
            max(MAX_UNGROUPED_CHILDREN, len(children) // MAX_UNGROUPED_CHILDREN),
        )
        targets = range(size, len(children) - size // 2, size)
        cuts = [
            min(
                range(target - size // 3, target + size // 3),
                key=lambda cut: (widths[cut], abs(cut - target)),
            )
            for target in targets
        ]
        bounds = pairwise([0, *cuts, len(children)])
        return [
            self._make_fold(f"part {number}", children[start:stop])
            for number, (start, stop) in enumerate(bounds, 1)
        ]

    def _group_unchanged(self, children: Sequence[Node]) -> Sequence[Node]:
        """Replace each run of unmarked children by a fold. A node adjacent to a change stays visible as context."""
        marks = self.marks or {}
        is_marked = [
            False,
            *(any(node.name in marks for node in get_members(child)) for child in children),
            False,
        ]
        if not any(is_marked):
            return children
        grouped: list[Node] = []

        def is_foldable(index: int) -> bool:
            return not (
                is_marked[index + 1]
                if isinstance(children[index], Fold)
                else any(is_marked[index : index + 3])
            )

        for foldable, indices in groupby(range(len(children)), is_foldable):
            run = [children[index] for index in indices]
            grouped += [self._make_fold("unchanged", run)] if foldable and len(run) > 2 else run
        return grouped
