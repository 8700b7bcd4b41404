"""Finds structure in a large graph in two ways: from the scopes in node names, and from runs of repeated blocks."""

import math
import re
from collections.abc import Hashable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from workbench.graph.ir import Graph, Node

Scope = tuple[str, ...]
_MAX_PERIOD = 600  # the longest block to search for
_MAX_RUNS = 24  # per sequence
_MAX_CANDIDATES = 500
_MIN_SAVED_NODES = 8


def _parse_scope(name: str) -> Scope:
    """Parse a name such as `/encoder/layer.0/query/MatMul` into `("encoder", "layer.0", "query")`."""
    return tuple(re.findall(r"[^/.]+(?:\.\d+(?![^/.]))?", name)[:-1])


def infer_scopes(graph: Graph) -> dict[Node, Scope]:
    """Return the scope of each node.

    A node whose name has no scope, such as one that an optimizer created, gets the common prefix of its
    neighbors' scopes."""
    parsed = {node: _parse_scope(node.name) for node in graph.nodes}
    if not any(parsed.values()):
        return parsed
    upstream: dict[Node, Scope | None] = {}  # None for a node that reads only constants
    depths: dict[Node, int] = {}
    for node in graph.nodes:
        producers = [graph.producers[tensor] for tensor in node.operands if tensor in graph.producers]
        deepest = max(
            (producer for producer in producers if upstream[producer] is not None),
            key=depths.__getitem__,
            default=None,
        )
        reads_no_input = all(tensor.is_constant or tensor in graph.producers for tensor in node.operands)
        upstream[node] = parsed[node] or (upstream[deepest] if deepest else None if reads_no_input else ())
        depths[node] = depths[deepest] + 1 if deepest else 0
    downstream: dict[Node, Scope] = {}
    scopes: dict[Node, Scope] = {}
    for node in reversed(graph.nodes):
        consumers = [consumer for tensor in node.outputs for consumer in graph.consumers.get(tensor, ())]
        downstream[node] = parsed[node] or (downstream[consumers[0]] if consumers else ())
        if (upstream_scope := upstream[node]) is None:
            scopes[node] = scopes[consumers[0]] if consumers else ()
        else:
            scopes[node] = tuple(
                component
                for component, _ in takewhile(
                    lambda pair: pair[0] == pair[1], zip(upstream_scope, downstream[node])
                )
            )
    return scopes


class RepeatedRun(NamedTuple):
    start: int
    stop: int
    period: int

    @property
    def repeat_count(self) -> int:
        return max(self.stop - self.start, 0) // self.period


def _find_periodic_runs(tokens: Sequence[Hashable]) -> Iterator[RepeatedRun]:
    """Yield every maximal run of `tokens` that equals itself shifted by one period."""
    token_ids: dict[Hashable, int] = {}
    sequence = np.array([token_ids.setdefault(token, len(token_ids)) for token in tokens], np.int32)
    for period in range(1, min(len(tokens) // 2, _MAX_PERIOD) + 1):
        matches = np.concatenate([[False], sequence[period:] == sequence[:-period], [False]])
        if np.count_nonzero(matches[1 :: max(period // 2, 1)]):
            starts, stops = np.flatnonzero(matches[1:] != matches[:-1]).reshape(-1, 2).T
            is_long = stops - starts >= period
            yield from (
                RepeatedRun(start, stop + period, period)
                for start, stop in zip(starts[is_long].tolist(), stops[is_long].tolist())
            )


def find_repeats(
    tokens: Sequence[Hashable], sizes: Sequence[int], widths: Sequence[int]
) -> list[RepeatedRun]:
    """Return non-overlapping runs of repeated blocks in order, greedily choosing those that hide the most nodes.

    Token `i` represents `sizes[i]` nodes, and `widths[i]` tensors cross a cut before it."""
    prefix_sums = np.concatenate([[0], np.cumsum(sizes)]).tolist()

    def score_run(run: RepeatedRun) -> float:
        block_size = (
            prefix_sums[run.start + run.period] - prefix_sums[run.start] if run.repeat_count > 1 else 0
        )
        # The square root prefers 20 repeats of one layer to 2 repeats of 10 layers.
        return (
            (run.repeat_count - 1) * math.sqrt(block_size)
            if (run.repeat_count - 1) * block_size >= _MIN_SAVED_NODES
            else 0
        )

    candidates = sorted(_find_periodic_runs(tokens), key=score_run, reverse=True)[:_MAX_CANDIDATES]
    runs: list[RepeatedRun] = []
    gaps = [(0, len(tokens))]
    while gaps and len(runs) < _MAX_RUNS:
        low, high = gaps.pop(0)
        clipped = (RepeatedRun(max(run.start, low), min(run.stop, high), run.period) for run in candidates)
        if (best := max(clipped, key=score_run, default=None)) is None or not score_run(best):
            continue
        length = best.repeat_count * best.period
        start = min(range(best.start, best.stop - length + 1), key=widths.__getitem__)
        runs.append(RepeatedRun(start, start + length, best.period))
        gaps += [(low, start), (start + length, high)]
    return sorted(runs)
