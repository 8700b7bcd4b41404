"""Queries on the addresses that regions write: by which region, more than once, never, or from a different source.

Tracing answers them without enumerating elements, because a set of addresses is itself a region:
the footprint, which copies each of them to itself.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.regions.notation import validate_integers
from workbench.regions.region import Region, View, as_regions, check_enumeration_limit, make_row_major_view
from workbench.regions.steps import StepBudgetError, StepRecorder
from workbench.regions.trace import split_into_nested, trace_reader
from workbench.support.errors import WorkbenchError


class Hop(NamedTuple):
    """The copy of one element: at `position` in its loops, `region` copies address `src` to address `dst`."""

    region: Region
    position: tuple[int, ...]
    src: int
    dst: int

    def __str__(self) -> str:
        def format_address(view: View) -> str:
            terms = (f"{iteration}·{stride}" for iteration, stride in zip(self.position, view.strides))
            return " + ".join([str(view.offset), *terms]) + f" = {view(self.position)}"

        return f"dst[{format_address(self.region.dst)}] ← src[{format_address(self.region.src)}]"


def locate(regions: Region | Iterable[Region], cell: int) -> Hop | None:
    """Return the `Hop` that writes destination address `cell`, or None if none of `regions` writes it."""
    (cell,) = validate_integers([cell], "Addresses (cell)")
    for region in as_regions(regions):
        # With a row-major source view, the source address of an element is its linear iteration number.
        counter = make_row_major_view(region.size)
        numbered = Region.create_unchecked(region.size, counter, region.dst)
        try:
            iteration = _find_source_address(numbered, cell)
        except StepBudgetError:
            iteration = next(iter(np.flatnonzero(region.list_addresses()[1] == cell).tolist()), None)
        if iteration is not None:
            position = tuple(iteration // stride % size for size, stride in zip(region.size, counter.strides))
            return Hop(region, position, region.src(position), cell)
    return None


def _find_source_address(region: Region, address: int) -> int | None:
    recorder = StepRecorder()
    reader = Region.create_unchecked((1,), View(address, (1,)), View(address, (1,)))
    for writer in split_into_nested([region.canonical()], recorder):
        for fused in trace_reader(writer, reader, recorder).fused:
            return fused.src.offset
    return None


def enumerate_copies(regions: Sequence[Region]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return all source and destination addresses, sorted by destination. This is the fallback if tracing fails."""
    check_enumeration_limit(sum(region.count for region in regions))
    src, dst = np.hstack([np.empty((2, 0), np.int64), *(region.list_addresses() for region in regions)])
    order = np.argsort(dst)
    return src[order], dst[order]


def find_duplicate_write(regions: Sequence[Region]) -> int | None:
    """Return an address that the canonical `regions` write more than once, or None."""
    for region in regions:
        # Two loops first collide at the least common multiple of their strides. This test takes no steps.
        if 0 in region.dst.strides:
            return region.dst.offset
        for (size, stride), (other_size, other_stride) in combinations(
            zip(region.size, region.dst.strides), 2
        ):
            if (collision := math.lcm(stride, other_stride)) < min(size * stride, other_size * other_stride):
                return region.dst.offset + collision
    try:
        recorder = StepRecorder(256 + 16 * len(regions) ** 2)
        for writer, other_writer in combinations(split_into_nested(regions, recorder), 2):
            for overlap in trace_reader(writer, other_writer.get_footprint(), recorder).fused:
                return overlap.dst.offset
    except StepBudgetError:
        addresses = enumerate_copies(regions)[1]
        return next(iter(addresses[1:][addresses[1:] == addresses[:-1]].tolist()), None)
    return None


def check_unique_writes(regions: Sequence[Region], name: str) -> None:
    """Raise if the canonical `regions` write an address twice. The message starts with `name`."""
    if (address := find_duplicate_write(regions)) is not None:
        raise WorkbenchError(
            f"{name} writes offset {address} twice, so the result depends on the order of the writes. "
            "Choose dst offsets and strides that give each element a distinct address."
        )


def subtract_regions(
    footprints: Iterable[Region], regions: Sequence[Region], recorder: StepRecorder
) -> list[Region]:
    """Return the subregions of `footprints` that none of the canonical `regions` writes."""
    remaining = list(footprints)
    for writer in split_into_nested(regions, recorder):
        remaining = [
            missed for footprint in remaining for missed in trace_reader(writer, footprint, recorder).missed
        ]
    return remaining


def find_first_missing(
    expected: Sequence[Region], actual: Sequence[Region], recorder: StepRecorder
) -> int | None:
    """Return the lowest address that `expected` writes and `actual` does not, or None. Both must be canonical."""
    missing = subtract_regions(map(Region.get_footprint, expected), actual, recorder)
    return min((region.dst.offset for region in missing), default=None)


def find_first_incorrect(
    expected: Sequence[Region], actual: Sequence[Region], recorder: StepRecorder
) -> int | None:
    """Return the lowest address that `actual` writes and `expected` does not write from the same source, or None."""
    writers = split_into_nested(expected, recorder)
    addresses = [
        address
        for writer in writers
        for region in actual
        for address in _find_conflicts(writer, region, recorder)
    ]
    if (extra := find_first_missing(actual, expected, recorder)) is not None:
        addresses.append(extra)
    return min(addresses, default=None)


def _find_conflicts(writer: Region, actual: Region, recorder: StepRecorder) -> Iterator[int]:
    """Yield addresses that `writer` and `actual` write from different sources, including the lowest such address."""
    # Both readers have the same source view, so they are partitioned identically. For each subregion, the first
    # trace gives the destination addresses, and the second gives the source addresses according to `actual`.
    expected_subregions = trace_reader(writer, actual.get_footprint(), recorder).fused
    actual_subregions = trace_reader(
        writer, Region.create_unchecked(actual.size, actual.dst, actual.src), recorder
    ).fused
    for expected, counterpart in zip(expected_subregions, actual_subregions):
        # Affine maps that differ do so at the first point of the domain or one iteration away from it.
        if expected.src.offset != counterpart.dst.offset:
            yield expected.dst.offset
        for axis, actual_stride in zip(expected.axes, counterpart.dst.strides):
            if axis.size > 1 and axis.src != actual_stride:
                yield expected.dst.offset + axis.dst
