"""Find the shapes that reach a node. Its path constrains each feature to intervals, and the features are related.

Every feature is a product of powers of the sizes, so bounds on logarithms form a linear program. Branch and bound
over integer sizes, with that program to narrow each box, finds a shape or proves that none exists."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, lru_cache
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.heuristics.features import FEATURES, MAX_SIZE, Shape, compute_features
from workbench.heuristics.tree import Branch, Tree

Intervals = tuple[tuple[float, float], ...]
Box = NDArray[np.float64]  # two rows: the minimum and the maximum of m, n, k and b

MAX_BOXES = 1000
# Covers the float32 rounding of a feature, in logarithms.
_ROUNDING_MARGIN = 4e-7
_INFINITY_BITS = 0x7F800000
_CORNERS = np.array(list(product((False, True), repeat=4)))


class FeasibleSet(NamedTuple):
    """The shapes that follow one path. `shape` is an example, or None if the search exceeded `MAX_BOXES`."""

    constraints: Mapping[str, Intervals]
    shape: Shape | None


ALL_SHAPES = FeasibleSet(dict.fromkeys(FEATURES, ((0.0, math.inf),)), Shape(1, 1, 1, 1))


def iterate_reachable_nodes(
    tree: Tree, root_set: FeasibleSet = ALL_SHAPES
) -> Iterator[tuple[int, FeasibleSet]]:
    """Yield, parents first, each node that a shape in `root_set` may reach, with its feasible set."""
    stack = [(0, root_set)]
    while stack:
        node_id, feasible_set = stack.pop()
        yield node_id, feasible_set
        node = tree.nodes[node_id]
        if not isinstance(node, Branch):
            continue
        example_outcome = feasible_set.shape and node.evaluate_condition(
            compute_features(*np.array(feasible_set.shape, np.float32))[node.feature]
        )
        for outcome, child in (False, node.if_false), (True, node.if_true):
            constraints = _add_constraint(feasible_set.constraints, node, outcome)
            if (
                child_set := FeasibleSet(constraints, feasible_set.shape)
                if example_outcome == outcome
                else _search_example(constraints)
            ):
                stack.append((child, child_set))


def solve_path(path: Iterable[tuple[Branch, bool]]) -> FeasibleSet | None:
    """Return the shapes for which each branch of `path` has its outcome, or None if there are none."""
    constraints = ALL_SHAPES.constraints
    for branch, outcome in path:
        constraints = _add_constraint(constraints, branch, outcome)
    return _search_example(constraints)


def _add_constraint(
    constraints: Mapping[str, Intervals], branch: Branch, outcome: bool
) -> Mapping[str, Intervals]:
    intervals = tuple(
        interval
        for low, high in _solve_comparison(branch.operator, branch.threshold, outcome)
        for interval in _clip_intervals(constraints[branch.feature], low, high)
    )
    return {**constraints, branch.feature: intervals}


def _reinterpret_bits(bits: int) -> np.float32:
    return np.int32(bits).view(np.float32)


@lru_cache(maxsize=4096)
def _solve_comparison(operator: str, threshold: float, outcome: bool) -> Intervals:
    """Return the float32 values for which a comparison has `outcome`, by bisection on the comparison itself."""
    evaluate_condition = Branch("", operator, threshold, 0, 0).evaluate_condition
    # Non-negative floats sort like their bits, and the outcome changes at most once in each direction.
    threshold_bits = int(np.float32(threshold).view(np.int32))
    threshold_outcome = evaluate_condition(_reinterpret_bits(threshold_bits))

    def find_boundary(step: int, end: int) -> int:
        """Return the bits of the last value from the threshold towards `end` that has `threshold_outcome`."""
        bit_range = range(threshold_bits + step, end + step, step)
        if not bit_range or evaluate_condition(_reinterpret_bits(bit_range[0])) != threshold_outcome:
            return threshold_bits
        if evaluate_condition(_reinterpret_bits(end)) == threshold_outcome:
            return end
        return threshold_bits + step * bisect_left(
            bit_range,
            True,
            key=lambda bits: bool(evaluate_condition(_reinterpret_bits(bits)) != threshold_outcome),
        )

    low, high = find_boundary(-1, 0), find_boundary(1, _INFINITY_BITS)
    spans = [(low, high)] if outcome == threshold_outcome else [(0, low - 1), (high + 1, _INFINITY_BITS)]
    return tuple(
        (float(_reinterpret_bits(first)), float(_reinterpret_bits(last)))
        for first, last in spans
        if first <= last
    )


def _clip_intervals(intervals: Intervals, low: float, high: float) -> Intervals:
    return tuple(
        (max(first, low), min(last, high)) for first, last in intervals if first <= high and last >= low
    )


def _search_example(constraints: Mapping[str, Intervals]) -> FeasibleSet | None:
    """Search for a small shape that satisfies `constraints`. Return None if it is proved that none does."""
    # Drop the intervals of a size that contain no integer.
    constraints = {
        name: tuple(span for span in spans if name not in Shape._fields or math.ceil(span[0]) <= span[1])
        for name, spans in constraints.items()
    }
    boxes = [np.array([[1.0] * 4, [MAX_SIZE] * 4])]
    for _ in range(MAX_BOXES):
        if not boxes:
            return None
        box = boxes.pop()
        corners = np.where(_CORNERS, box[1], box[0]).astype(np.float32)
        values = np.array(list(compute_features(*corners.T).values()))
        min_corner_values = values[:, 0].tolist()
        if all(
            _clip_intervals(constraints[name], value, value)
            for name, value in zip(FEATURES, min_corner_values)
        ):
            return FeasibleSet(constraints, Shape(*map(int, box[0])))
        narrowed = _narrow_box(box, constraints, values)
        if narrowed is not None:
            boxes += _split_box(narrowed) if (narrowed[0] == box[0]).all() else [narrowed]
    return FeasibleSet(constraints, None)


def _narrow_box(box: Box, constraints: Mapping[str, Intervals], corners: NDArray[np.float32]) -> Box | None:
    """Shrink `box` to the range that may satisfy `constraints`. `corners` has the features at its corners."""
    bounds = []
    # A feature is monotonic in each size, rounding included, so the corners give its exact range.
    for name, min_value, max_value in zip(
        FEATURES, corners.min(axis=1).tolist(), corners.max(axis=1).tolist()
    ):
        if not (spans := _clip_intervals(constraints[name], min_value, max_value)):
            return None
        bounds.append((spans[0][0], spans[-1][1]))
    scale, weights, spreads = _compute_bases()
    low, high = np.log(bounds).T - scale
    centers, radii = weights @ ((low + high) / 2), spreads @ ((high - low) / 2 + _ROUNDING_MARGIN)
    low, high = (centers - radii).max(axis=0), (centers + radii).min(axis=0)
    narrowed = np.array(
        [np.maximum(box[0], np.ceil(np.exp(low[:4]))), np.minimum(box[1], np.exp(high[:4]) // 1)]
    )
    return None if (low > high).any() or (narrowed[0] > narrowed[1]).any() else narrowed


@cache
def _compute_bases() -> tuple[NDArray[np.float64], ...]:
    """Each feature's constant factor, and its powers of every four features that determine the rest.

    All are in logarithms. By duality, the tightest bound over these bases solves the linear program."""
    probes = np.vstack([np.ones(4), 1 + np.eye(4)]).astype(np.float32)
    values = np.array(list(compute_features(*probes.T).values()), np.float64)
    powers = np.log2(values[:, 1:] / values[:, :1]).round()
    weights = []
    for basis in map(list, combinations(range(len(FEATURES)), 4)):
        if abs(np.linalg.det(powers[basis])) > 0.5:
            weights.append(np.zeros((len(FEATURES), len(FEATURES))))
            weights[-1][:, basis] = powers @ np.linalg.inv(powers[basis])
    return np.log(values[:, 0]), np.array(weights), np.abs(weights)


def _split_box(box: Box) -> list[Box]:
    """Split the narrowest unfixed size of `box` into its minimum and two halves of the rest, the minimum last."""
    widths = box[1] - box[0]
    if not widths.any():
        return []
    axis = np.where(widths > 0, widths, np.inf).argmin()
    low, high = box[:, axis]
    middle = math.isqrt(int(low) * int(high))
    boxes = []
    for first, last in (middle + 1, high), (low + 1, middle), (low, low):
        if first <= last:
            boxes.append(box.copy())
            boxes[-1][:, axis] = first, last
    return boxes
