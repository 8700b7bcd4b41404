"""The exact set of elements that an access touches over ranges of its loops, as intervals of offsets.

Iterators that share no division and no guard are independent, so the set is a sum of small sets."""

from collections.abc import Iterable, Mapping, Sequence
from collections.abc import Iterator as PythonIterator
from math import prod
from typing import NamedTuple

import numpy as np

from workbench.expr.evaluate import GridEvaluator
from workbench.expr.index import Guard, Index, IndirectIndex, Iterator
from workbench.expr.scalar import Array, Piecewise, Read, Scalar

_MAX_POINTS = 1 << 21  # in one enumerated array


class GuardedAccess(NamedTuple):
    access: Read
    guards: tuple[Guard, ...]


class Intervals(NamedTuple):
    """The offsets `start + n` for each of `starts` and `0 <= n < length`. The intervals may overlap."""

    starts: Array
    length: int


def find_guarded_reads(value: Scalar, guards: tuple[Guard, ...]) -> PythonIterator[GuardedAccess]:
    """Yield each read in `value`, with `guards` and the guards of the branches around it."""
    stack, visited = [(value, guards)], set[tuple[Scalar, tuple[Guard, ...]]]()
    while stack:
        node, enclosing = item = stack.pop()
        if item in visited:
            continue
        visited.add(item)
        if isinstance(node, Read) and node.subscripts:
            yield GuardedAccess(node, enclosing)
        if isinstance(node, Piecewise):
            stack += [(node.fill, enclosing), *((branch, enclosing + own) for own, branch in node.branches)]
        else:
            children = [*node.children, *(index.value for index in node.indirect_indices)]
            stack += [(child, enclosing) for child in reversed(children)]


def _group_iterators(couplings: Iterable[frozenset[Iterator]]) -> list[frozenset[Iterator]]:
    groups: list[frozenset[Iterator]] = []
    for coupled in couplings:
        merged = coupled.union(*(group for group in groups if group & coupled))
        groups = [*(group for group in groups if not group & coupled), merged]
    return groups


def compute_footprint(
    offset: Index, guards: Sequence[Guard], ranges: Mapping[Iterator, range]
) -> Intervals | None:
    """Return the values of `offset` where `guards` hold. An iterator that is not in `ranges` takes every value.

    Return None if they depend on data, or are too many to enumerate."""
    indices = [offset, *(guard.index for guard in guards)]
    if any(isinstance(atom, IndirectIndex) for index in indices for atom in index.atoms):
        return None
    couplings = [*(atom.iterators for atom, _ in offset.terms), *(guard.index.iterators for guard in guards)]
    base, summands = offset.offset, list[Array]()
    for group in _group_iterators(couplings):
        group_ranges = {iterator: ranges.get(iterator, range(iterator.extent)) for iterator in group}
        shape = [len(values) for values in group_ranges.values()]
        if prod(shape) > _MAX_POINTS:
            return None
        evaluator, is_valid = GridEvaluator(group_ranges, {}), np.ones(shape, bool)
        for guard in (guard for guard in guards if guard.index.iterators <= group):
            position = evaluator.evaluate_index(guard.index)
            is_valid &= (position >= 0) & (position < guard.extent)
        terms = tuple(term for term in offset.terms if term[0].iterators <= group)
        values = np.sort(np.broadcast_to(evaluator.evaluate_index(Index(terms, 0)), shape)[is_valid])
        if not values.size:
            return Intervals(values, 1)
        base += int(values[0])
        if values[-1] > values[0]:
            summands.append(values[np.append(True, values[1:] > values[:-1])] - values[0])
    starts, length = np.array([base]), 1
    for values in sorted(summands, key=lambda values: int(values[1])):
        if np.diff(values).max() <= length:
            length += int(values[-1])
        elif starts.size * values.size > _MAX_POINTS:
            return None
        else:
            starts = np.unique(np.add.outer(values, starts), sorted=True)
    return Intervals(starts, length)


def count_blocks(footprints: Sequence[Intervals], block_size: int) -> int:
    """Return how many aligned blocks of `block_size` offsets contain an offset of any of `footprints`."""
    firsts = np.concatenate([starts // block_size for starts, _ in footprints])
    stops = np.concatenate([(starts + length - 1) // block_size + 1 for starts, length in footprints])
    order = np.argsort(firsts, kind="stable")
    firsts, stops = firsts[order], np.maximum.accumulate(stops[order])
    return int((stops - np.maximum(firsts, np.append(firsts[:1], stops[:-1]))).sum())
