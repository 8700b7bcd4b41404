"""The core of fusion: find the iteration of the writer's loops that wrote each address that the reader reads.

Dividing an address by the writer's strides delinearizes it into mixed-radix digits, one for each loop. Where no
digit carries or leaves its range, the digits are affine in the reader's index, and so is the source address.
Elsewhere the reader is split, cut or clipped until that holds for each subregion.
"""

import math
from collections.abc import Iterable, Sequence
from operator import mul
from typing import NamedTuple

from workbench.regions.region import Region, View
from workbench.regions.steps import Step, StepBudgetError, StepRecorder
from workbench.support.arithmetic import ceil_div


class ReaderPartition(NamedTuple):
    """The subregions of a reader, partitioned by whether the writer wrote what they read."""

    fused: list[Region]  # the subregions that read written addresses, now reading the writer's source
    missed: list[Region]  # the other subregions, unchanged


def trace_reader(writer: Region, reader: Region, recorder: StepRecorder) -> ReaderPartition:
    """Compose `reader` with `writer`, whose loops must nest. Only `reader.src` determines the partition."""
    partition = ReaderPartition([], [])
    stack = [reader]
    while stack:
        subregion = stack.pop()
        digits = _delinearize_reads(writer, subregion)
        if isinstance(digits, Step):
            recorder.add_step(digits)
            stack += reversed(digits.after)
            partition.missed.extend(digits.dropped)
        else:
            partition.fused.append(_compose_source(writer, subregion, digits, recorder))
    return partition


def split_into_nested(regions: Iterable[Region], recorder: StepRecorder) -> list[Region]:
    """Split canonical `regions` until their loops nest: each dst stride exceeds the span of the loops inside it."""
    nested = []
    stack = [region for region in regions if region.count][::-1]
    while stack:
        region = stack.pop()
        axis = _find_interleaved_axis(region)
        if axis is None:
            nested.append(region)
            continue
        if region.size[axis] > recorder.budget:
            raise StepBudgetError
        slices = tuple(
            region.slice_axis(axis, iteration, iteration + 1).canonical()
            for iteration in range(region.size[axis])
        )
        sentence = f"The writer's loops interleave, so take each iteration of loop {axis} separately."
        recorder.add_step(Step("unweave", sentence, (region,), slices, axis=axis))
        stack += reversed(slices)
    return nested


def _find_interleaved_axis(region: Region) -> int | None:
    """Return the shortest of the loops of `region` that do not nest, or None."""
    inner_span = 0
    for axis in reversed(range(len(region.size))):
        if region.dst.strides[axis] <= inner_span:
            return min(range(axis, len(region.size)), key=region.size.__getitem__)
        inner_span += (region.size[axis] - 1) * region.dst.strides[axis]
    return None


def _delinearize_reads(writer: Region, subregion: Region) -> list[View] | Step:
    """Return the writer's index as affine functions of the index of `subregion`, or else the next step to apply."""
    start, end = writer.dst.compute_bounds(writer.size)
    if step := _clip_axis(subregion, subregion.src, start, end):
        return step
    digits = []
    remainder = View(subregion.src.offset - start, subregion.src.strides)
    inner_span = end - start
    for size, stride in zip(writer.size, writer.dst.strides):
        inner_span -= (size - 1) * stride
        # Let rows begin where the padded tensor's rows do, so that reading a left margin is not a carry.
        margin = start % stride if start % stride + inner_span < stride else 0
        row, column = divide_view(View(remainder.offset + margin, remainder.strides), stride)
        if step := _avoid_carry(subregion, column, stride) or _restrict_digit(subregion, row, size - 1):
            return step
        digits.append(row)
        start, remainder = margin, View(column.offset - margin, column.strides)
    # Any remainder is an address between two written elements.
    return _restrict_digit(subregion, remainder, 0) or digits


def divide_view(value: View, divisor: int) -> tuple[View, View]:
    """Return an affine quotient and remainder, which equal `divmod` wherever the remainder is in [0, divisor)."""
    quotient, remainder = divmod(value.offset, divisor)
    quotient_strides = [(remainder + stride) // divisor for stride in value.strides]
    remainder_strides = [
        stride - quotient_stride * divisor for stride, quotient_stride in zip(value.strides, quotient_strides)
    ]
    return View(quotient, tuple(quotient_strides)), View(remainder, tuple(remainder_strides))


def _avoid_carry(subregion: Region, column: View, width: int) -> Step | None:
    """Return a step that splits or cuts a loop of `subregion` if `column` leaves [0, width)."""
    if _is_in_range(subregion, column, width - 1):
        return None
    for axis, (size, stride) in enumerate(zip(subregion.size, column.strides)):
        period = width // math.gcd(stride, width)
        if 1 < period <= size // 2:
            tile_count, tail_size = divmod(size, period)
            tail = (subregion.slice_axis(axis, size - tail_size, size),) if tail_size else ()
            sentence = (
                f"The writer moves in rows of {width}. Loop {axis} is back in the same column every {period} "
                f"iterations, so split its {size} iterations into {tile_count} × {period}"
                + (f" and {tail_size} more." if tail_size else ".")
            )
            return Step(
                "split", sentence, (subregion,), (subregion.tile_axis(axis, period), *tail), axis=axis
            )
    return _cut_axis(
        subregion, column, width - 1, f"runs over the end of one of the writer's rows of {width}"
    )


def _restrict_digit(subregion: Region, digit: View, high: int) -> Step | None:
    """Return a step that clips or cuts a loop of `subregion` if `digit` leaves [0, high]."""
    if _is_in_range(subregion, digit, high):
        return None
    return _clip_axis(subregion, digit, 0, high) or _cut_axis(
        subregion, digit, high, "crosses the edge of what was written"
    )


def _is_in_range(subregion: Region, value: View, high: int) -> bool:
    lowest, highest = value.compute_bounds(subregion.size)
    return lowest >= 0 and highest <= high


def _clip_axis(subregion: Region, value: View, low: int, high: int) -> Step | None:
    """Return a step that drops the iterations of one loop in which `value` is never in [low, high], or None."""
    lowest, highest = value.compute_bounds(subregion.size)
    if low <= lowest and highest <= high:
        return None
    if highest < low or high < lowest:
        return _drop_subregion(subregion)
    for axis in _find_varying_axes(subregion, value):
        first_low, first_high = _compute_first_iteration_bounds(subregion, value, axis)
        iterations = _solve_iteration_range(
            subregion.size[axis], value.strides[axis], low - first_high, high - first_low
        )
        if not iterations:
            return _drop_subregion(subregion)
        if iterations != range(subregion.size[axis]):
            sentence = (
                f"Of the {subregion.size[axis]} iterations of loop {axis}, only {iterations[0]} to {iterations[-1]} "
                "can read an element that the writer wrote, so clip the others."
            )
            kept = subregion.slice_axis(axis, iterations.start, iterations.stop)
            dropped = _slice_ranges(
                subregion, axis, (0, iterations.start), (iterations.stop, subregion.size[axis])
            )
            return Step("clip", sentence, (subregion,), (kept,), dropped, axis)
    return None


def _drop_subregion(subregion: Region) -> Step:
    sentence = f"The reads that start at offset {subregion.src.offset} find nothing that the writer wrote: clip them."
    return Step("clip", sentence, (subregion,), (), (subregion,))


def _cut_axis(subregion: Region, value: View, high: int, cause: str) -> Step:
    """Cut the loop with the largest stride in `value`, around the iterations in which `value` stays in [0, high]."""
    axis = max(_find_varying_axes(subregion, value), key=lambda axis: abs(value.strides[axis]))
    first_low, first_high = _compute_first_iteration_bounds(subregion, value, axis)
    iterations = _solve_iteration_range(
        subregion.size[axis], value.strides[axis], -first_low, high - first_high
    ) or range(1)
    cut_points = [point for point in (iterations.start, iterations.stop) if 0 < point < subregion.size[axis]]
    sentence = f"Loop {axis} {cause}, so cut it before turn {' and '.join(map(str, cut_points))}."
    after = _slice_ranges(subregion, axis, *zip([0, *cut_points], [*cut_points, subregion.size[axis]]))
    return Step("cut", sentence, (subregion,), after, axis=axis)


def _find_varying_axes(subregion: Region, value: View) -> list[int]:
    """Return the loops of `subregion` that change `value`."""
    return [axis for axis, stride in enumerate(value.strides) if stride and subregion.size[axis] > 1]


def _compute_first_iteration_bounds(subregion: Region, value: View, axis: int) -> tuple[int, int]:
    """Return the bounds of `value` during the first iteration of loop `axis`."""
    return value.compute_bounds((*subregion.size[:axis], 1, *subregion.size[axis + 1 :]))


def _solve_iteration_range(size: int, stride: int, low: int, high: int) -> range:
    """Return the iterations i in `range(size)` with low <= i·stride <= high."""
    if stride < 0:
        stride, low, high = -stride, -high, -low
    return range(max(0, ceil_div(low, stride)), min(size, high // stride + 1))


def _slice_ranges(subregion: Region, axis: int, *ranges: tuple[int, int]) -> tuple[Region, ...]:
    return tuple(subregion.slice_axis(axis, start, stop) for start, stop in ranges if start < stop)


def _compose_source(
    writer: Region, subregion: Region, digits: Sequence[View], recorder: StepRecorder
) -> Region:
    """Substitute `digits` into `writer.src`, and return `subregion` with that source view."""
    iteration = [digit.offset for digit in digits]
    index_steps = zip(*(digit.strides for digit in digits))
    source = View(
        writer.src(iteration),
        tuple(sum(map(mul, index_step, writer.src.strides)) for index_step in index_steps),
    )
    fused = Region.create_unchecked(subregion.size, source, subregion.dst)
    first_element = Region.create_unchecked((1,) * len(subregion.size), source, subregion.dst)
    align_sentence = (
        f"The first read is at offset {subregion.src.offset}, "
        f"which iteration {iteration} copied from offset {source.offset}."
    )
    recorder.add_step(Step("align", align_sentence, (subregion, writer), (first_element,)))
    compose_sentence = (
        f"Each loop advances the writer's index by a constant, "
        f"so the strides {list(subregion.src.strides)} become {list(source.strides)} in the source."
    )
    recorder.add_step(Step("compose", compose_sentence, (subregion, writer), (fused,)))
    return fused
