"""Strategies that pair the tensors and match the nodes of two models.

Each pair of tensors is a seed, from which matches propagate to its consumers and producers."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import partial
from itertools import islice, product

from workbench.comparison.model_diff.array_matching import find_equivalence_classes, is_distinctive
from workbench.comparison.model_diff.signatures import (
    LabeledGraph,
    get_all_operands,
    get_operator_id,
    is_commutative,
)
from workbench.graph.ir import Node, Tensor

# Maps a model's index, 0 or 1, and one of its items to a key. The key None matches nothing.
type KeyFunction[Item] = Callable[[int, Item], Hashable]
_MAX_LOOKAHEAD = 12  # nodes that may be skipped to find a match
_MAX_ALIGNMENT_PAIRS = 4_000_000  # node pairs; with more, the quadratic sequence alignment is skipped


def pair_by_keys[Item](
    first: Iterable[Item], second: Iterable[Item], *keys: KeyFunction[Item]
) -> list[tuple[Item, Item]]:
    """Pair, in order, the items that agree on the first of `keys`; then the remaining items on each later key."""
    left, right, pairs = list(first), list(second), list[tuple[Item, Item]]()
    for key in keys:
        if not left or not right:
            break
        right_by_key: dict[Hashable, deque[Item]] = defaultdict(deque)
        for item in right:
            right_by_key[key(1, item)].append(item)
        right_by_key.pop(None, None)
        matches = {item: others.popleft() for item in left if (others := right_by_key.get(key(0, item)))}
        matched_right = set(matches.values())
        left, right = (
            [item for item in left if item not in matches],
            [x for x in right if x not in matched_right],
        )
        pairs += matches.items()
    return pairs


class GraphMatcher:
    """`tensors[i]` and `nodes[i]` map the tensors and nodes of model i to their partners in the other model."""

    def __init__(self, first: LabeledGraph, second: LabeledGraph, tolerance: float, is_resized: bool) -> None:
        """`is_resized` means that the models' input shapes differ, so ranks are compared instead of shapes."""
        self.models, self.tolerance, self._is_resized = (first, second), tolerance, is_resized
        self.tensors: tuple[dict[Tensor, Tensor], ...] = ({}, {})
        self.nodes: tuple[dict[Node, Node], ...] = ({}, {})
        self.reordered: set[Tensor] = set()  # tensors of the first model whose partners have another layout
        self._seeds: deque[Tensor] = deque()

    def pair_tensors(self, first: Tensor, second: Tensor) -> None:
        if first.name and second.name and first not in self.tensors[0] and second not in self.tensors[1]:
            self.tensors[0][first], self.tensors[1][second] = second, first
            self._seeds.append(first)

    def _get_shape_key(self, tensor: Tensor) -> Hashable:
        return len(tensor.shape or ()) if self._is_resized else tensor.shape

    def _match_nodes(self, first: Node, second: Node) -> None:
        self.nodes[0][first], self.nodes[1][second] = second, first
        for old, new in zip(first.outputs, second.outputs):
            # A Conv with different weights may have absorbed its consumer, and so compute a different tensor.
            consumer_ops = [
                {get_operator_id(node) for node in model.get_consumers(t)}
                for model, t in zip(self.models, (old, new))
            ]
            is_aligned = (
                self._get_exact_key(0, first) == self._get_exact_key(1, second)
                or consumer_ops[0] & consumer_ops[1]
            )
            if is_aligned and self._get_shape_key(old) == self._get_shape_key(new):
                self.pair_tensors(old, new)
        for old, new in self.align_operands(first, second):
            is_computed = old in self.models[0].graph.producers and new in self.models[1].graph.producers
            if is_computed and self._get_shape_key(old) == self._get_shape_key(new):
                self.pair_tensors(old, new)

    def align_operands(self, first: Node, second: Node) -> list[tuple[Tensor, Tensor]]:
        """Return the pairs of corresponding operands of the matched nodes `first` and `second`."""
        if not is_commutative(first):
            return [
                (old, new)
                for old, new in zip(get_all_operands(first), get_all_operands(second))
                if old and new
            ]

        def get_producer(model_index: int, tensor: Tensor) -> Node | None:
            return self.models[model_index].graph.producers.get(tensor)

        return pair_by_keys(
            first.operands,
            second.operands,
            self._get_pair_id,
            lambda model_index, t: self.models[model_index].weights.get(t),
            lambda model_index, t: (
                (node := get_producer(model_index, t)) and self.models[model_index].labels[node]
            ),
            lambda model_index, t: (
                t.shape,
                t in self.models[model_index].weights,
                (node := get_producer(model_index, t)) and node.op,
            ),
            lambda model_index, t: t in self.models[model_index].weights,
        )

    def _get_pair_id(self, model_index: int, tensor: Tensor) -> int | None:
        """Return an id that both tensors of a pair share, or None if `tensor` is unpaired."""
        return (
            None
            if tensor not in self.tensors[model_index]
            else id(self.tensors[1][tensor] if model_index else tensor)
        )

    def _find_unmatched(self, model_index: int, nodes: Iterable[Node] | None = None) -> list[Node]:
        return [
            n
            for n in (self.models[model_index].order if nodes is None else nodes)
            if n not in self.nodes[model_index]
        ]

    def _get_exact_key(self, model_index: int, node: Node) -> Hashable:
        return self.models[model_index].labels[node]

    def _get_inexact_key(self, _model_index: int, node: Node) -> Hashable:
        return get_operator_id(node), self._get_shape_key(node.outputs[0])

    def _match_consumers(self, first: Tensor, label: KeyFunction[Node]) -> None:
        def compute_operand_key(model_index: int, node: Node) -> Hashable:
            sources = [
                self._get_pair_id(model_index, tensor) or 0
                for tensor in self.models[model_index].get_variable_operands(node)
            ]
            return (
                (label(model_index, node), *(sorted(sources) if is_commutative(node) else sources))
                if all(sources)
                else None
            )

        def extend_key(extra: KeyFunction[Node]) -> KeyFunction[Node]:
            return lambda model_index, node: (
                (key := compute_operand_key(model_index, node)) and (key, extra(model_index, node))
            )

        tensor_pair = first, self.tensors[0][first]
        left, right = (
            self._find_unmatched(
                model_index, self.models[model_index].get_consumers(tensor_pair[model_index])
            )
            for model_index in (0, 1)
        )
        # Equal siblings, such as the three projections of an attention, are distinguished by their consumers.
        hints: list[KeyFunction[Node]] = [
            lambda model_index, node: self._get_pair_id(model_index, node.outputs[0]) or (model_index, node),
            lambda model_index, node: (self.models[model_index].hash_downstream(node), node.name),
            lambda model_index, node: self.models[model_index].hash_downstream(node),
        ]
        for pair in pair_by_keys(
            left, right, *map(extend_key, hints if len(left + right) > 2 else ()), compute_operand_key
        ):
            self._match_nodes(*pair)

    def _match_producers(self, first: Tensor, label: KeyFunction[Node]) -> None:
        old, new = (
            self.models[0].graph.producers.get(first),
            self.models[1].graph.producers.get(self.tensors[0][first]),
        )
        if (
            old
            and new
            and old not in self.nodes[0]
            and new not in self.nodes[1]
            and label(0, old) == label(1, new)
        ):
            self._match_nodes(old, new)

    def propagate_matches(self, backward: bool = True) -> None:
        """Match equal nodes, outwards from every new pair."""
        while self._seeds:
            seed = self._seeds.popleft()
            self._match_consumers(seed, self._get_exact_key)
            if backward:
                self._match_producers(seed, self._get_exact_key)

    def propagate_from_all_pairs(self) -> None:
        self._seeds = deque(self.tensors[0])
        self.propagate_matches()

    def propagate_inexact_matches(self) -> None:
        """Match nodes with the same operator but different weights or attributes, and propagate from those."""
        self.propagate_matches()
        # Backwards first: a fused node gives the value of the last node that it replaces, not of the first.
        for match_from in (self._match_producers, self._match_consumers):
            self._visit_pairs(partial(match_from, label=self._get_inexact_key))

    def _visit_pairs(self, match_from: Callable[[Tensor], None]) -> None:
        """Call `match_from` on the first tensor of every pair, depth first, including the pairs that it adds."""
        worklist = list(reversed(self.tensors[0]))
        while worklist:
            pair_count = len(self.tensors[0])
            match_from(worklist.pop())
            self.propagate_matches()
            worklist += islice(reversed(self.tensors[0]), len(self.tensors[0]) - pair_count)

    def _find_downstream_candidates(self, model_index: int, tensor: Tensor) -> list[Node]:
        """Return the nearest unmatched nodes that are reachable from `tensor` through unpaired tensors."""
        model = self.models[model_index]
        candidates = self._find_unmatched(model_index, model.get_consumers(tensor))[:_MAX_LOOKAHEAD]
        for node in candidates:
            unpaired = (t for t in node.outputs if t not in self.tensors[model_index])
            consumers = self._find_unmatched(
                model_index, (consumer for t in unpaired for consumer in model.get_consumers(t))
            )
            candidates += [consumer for consumer in consumers if consumer not in candidates][
                : _MAX_LOOKAHEAD - len(candidates)
            ]
        return candidates

    def match_by_lookahead(self, do_values_agree: Callable[[Tensor, Tensor], bool | None]) -> None:
        """Resume matching after a few nodes that only one model has. `do_values_agree` returns None without values."""

        def match_from(first: Tensor) -> None:
            second = self.tensors[0][first]
            candidate_pairs = product(
                enumerate(self._find_downstream_candidates(0, first)),
                enumerate(self._find_downstream_candidates(1, second)),
            )
            equal_pairs = [
                (a + b, old, new)
                for (a, old), (b, new) in candidate_pairs
                if self._get_exact_key(0, old) == self._get_exact_key(1, new)
            ]
            for _, old, new in sorted(equal_pairs, key=lambda entry: entry[0]):
                if not do_values_agree(first, second) or do_values_agree(old.outputs[0], new.outputs[0]):
                    return self._match_nodes(old, new)
            return None

        self._visit_pairs(match_from)

    def pair_by_value(self, any_order: bool = False) -> None:
        """Pair the computed tensors that hold the same numbers."""
        unpaired = [
            [
                tensor
                for node in reversed(
                    model.order
                )  # among equal tensors prefer the last, which other nodes read
                for tensor in node.outputs
                if tensor not in self.tensors[model_index] and tensor not in model.weights
            ]
            for model_index, model in enumerate(self.models)
        ]
        sizes = set.intersection(*({tensor.size for tensor in tensors} for tensors in unpaired))
        values = {(s, t): self.models[s].get_value(t) for s in (0, 1) for t in unpaired[s] if t.size in sizes}
        classes = find_equivalence_classes(
            {k: v for k, v in values.items() if is_distinctive(v)}, self.tolerance, any_order
        )

        def make_class_key(hint: Callable[[LabeledGraph, Tensor], Hashable]) -> KeyFunction[Tensor]:
            return lambda model_index, t: (
                (representative := classes.get((model_index, t)))
                and (representative, hint(self.models[model_index], t))
            )

        for first, second in pair_by_keys(
            unpaired[0],
            unpaired[1],
            make_class_key(lambda model, t: model.labels[model.graph.producers[t]]),
            make_class_key(
                lambda model, t: tuple(sorted(model.labels[node] for node in model.get_consumers(t)))
            ),
            make_class_key(lambda model, t: model.graph.producers[t].op),
            make_class_key(lambda model, t: 0),
        ):
            self.pair_tensors(first, second)
            if any_order:
                self.reordered.add(first)

    def match_by_weights(self) -> None:
        """Match the nodes whose weights no other node has."""

        def find_unique_nodes(model_index: int) -> Iterator[Node]:
            model, groups = self.models[model_index], defaultdict(list)
            for node in self._find_unmatched(model_index):
                if any(tensor.size > 1 and tensor in model.weights for tensor in node.operands):
                    groups[model.labels[node]].append(node)
            return (nodes[0] for nodes in groups.values() if len(nodes) == 1)

        for pair in pair_by_keys(find_unique_nodes(0), find_unique_nodes(1), self._get_exact_key):
            self._match_nodes(*pair)

    def match_by_order(self, candidates: Sequence[Collection[Node]]) -> None:
        """Match sequences of equal nodes among the unmatched `candidates`, as a text diff matches lines."""
        left, right = (
            [node for node in self._find_unmatched(model_index) if node in candidates[model_index]]
            for model_index in (0, 1)
        )
        labels = [
            [self._get_exact_key(model_index, node) for node in nodes]
            for model_index, nodes in enumerate((left, right))
        ]
        if len(left) * len(right) > _MAX_ALIGNMENT_PAIRS or labels[0] == labels[1]:
            pairs = pair_by_keys(left, right, self._get_exact_key)
        else:
            blocks = SequenceMatcher(None, labels[0], labels[1], autojunk=False).get_matching_blocks()
            pairs = [
                (left[block.a + offset], right[block.b + offset])
                for block in blocks
                for offset in range(block.size)
            ]
        for pair in pairs:
            self._match_nodes(*pair)
