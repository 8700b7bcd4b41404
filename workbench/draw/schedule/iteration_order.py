"""Draws the order in which a loop visits the operands: one frame for each step, over a rectangle for each tensor.

The frames are groups of one SVG, which the browser shows in turn."""

from collections.abc import Mapping, Sequence
from itertools import islice
from math import log, prod
from typing import NamedTuple

import numpy as np

from workbench.draw.core import palette
from workbench.draw.core.formatting import truncate_start
from workbench.draw.core.markup import Markup, join_markup, tag
from workbench.draw.core.picture import Picture, draw_label, stack_vertically, wrap_pictures
from workbench.draw.schedule.footprints import (
    GuardedAccess,
    Intervals,
    compute_footprint,
    find_guarded_reads,
)
from workbench.expr.index import Index, Iterator, linearize_indices
from workbench.expr.scalar import Operand, Read
from workbench.loop_ir.nest import LoopNest
from workbench.support.arithmetic import ceil_div

_MAX_FRAMES, _MAX_STEPS_PER_RUN = 48, 16
_MAX_OPERANDS, _MAX_ACCESSES = 6, 9  # the latter for each operand
_MAX_SIDE, _ELEMENT_SIZE, _MIN_MARK = 140, 14, 2  # pixels
_COLORS = (palette.BLUE, palette.ORANGE, palette.PURPLE, palette.SKY, palette.RED)

Frame = Mapping[Iterator, range]  # the iterations of the selected loop and of those around it


class Rectangle(NamedTuple):
    left: int
    right: int
    top: int
    bottom: int


def list_frames(nest: LoopNest, loop_name: str) -> list[Frame]:
    """Return the first steps of the loop in program order. A step of a long loop covers several iterations."""
    *outer, selected = (loop.iterator for loop in nest.loops[: nest.find_loop(loop_name) + 1])
    step_size = ceil_div(selected.extent, _MAX_STEPS_PER_RUN)
    counts = [*(iterator.extent for iterator in outer), ceil_div(selected.extent, step_size)]
    frames: list[Frame] = []
    for *values, step in islice(np.ndindex(*(min(count, _MAX_FRAMES) for count in counts)), _MAX_FRAMES):
        frame = {iterator: range(value, value + 1) for iterator, value in zip(outer, values)}
        frames.append(frame | {selected: range(selected.extent)[step * step_size : (step + 1) * step_size]})
    return frames


def format_frame(frame: Frame) -> str:
    return ", ".join(
        f"{iterator.name} = {values[0]}" + f"…{values[-1]}" * (len(values) > 1)
        for iterator, values in frame.items()
    )


def list_tensor_accesses(nest: LoopNest) -> dict[Operand, list[GuardedAccess]]:
    """Return the accesses to each input and then to the result. A copy's reads are attributed to its source."""
    computation, packed = nest.computation, dict(nest.packed_values)
    sources = [computation, *(cache.computation for cache in nest.caches), *packed.values()]
    values = [value for source in sources for value in source.terms + source.values]
    accesses = [access for value in values for access in find_guarded_reads(value, computation.guards)]
    accesses.sort(key=lambda each: each.access.operand.name)
    accesses += [GuardedAccess(x, computation.guards + computation.store_mask) for x in computation.targets]
    by_operand: dict[Operand, list[GuardedAccess]] = {}
    for each in dict.fromkeys(accesses):
        if each.access.operand not in packed:
            by_operand.setdefault(each.access.operand, []).append(each)
    return by_operand


def get_row_major_offset(access: Read) -> Index:
    """Return the element's offset in the tensor's own axis order, whatever its layout in memory."""
    *indices, address = access.subscripts
    return linearize_indices(indices, access.operand.shape) if indices else address


class OperandGrid:
    """A tensor as a matrix. Its leading axes make the rows, divided from the others so that it is nearly square."""

    def __init__(self, operand: Operand) -> None:
        splits = [(prod(operand.shape[:n]), prod(operand.shape[n:])) for n in range(max(operand.rank, 1))]
        self.row_count, self.column_count = min(splits, key=lambda shape: abs(log(shape[0] / shape[1])))
        scale = min(_MAX_SIDE / max(self.row_count, self.column_count), _ELEMENT_SIZE)
        self.height, self.width = (
            max(round(count * scale), min(count * _ELEMENT_SIZE, _MAX_SIDE // 2))
            for count in (self.row_count, self.column_count)
        )

    def cover_footprint(self, footprint: Intervals) -> list[Rectangle]:
        """Return the rectangles, in pixels, that cover the elements of `footprint`."""
        column_count = self.column_count
        top, left = np.divmod(footprint.starts, column_count)
        bottom, right = np.divmod(footprint.starts + footprint.length - 1, column_count)
        zero, last = np.zeros_like(top), np.full_like(top, column_count - 1)
        # An interval is the end of its first row, some full rows, and the start of its last row.
        corners = np.concatenate(
            [
                np.stack([left, np.where(top == bottom, right, last), top, top], 1),
                np.stack([zero, last, top + 1, bottom - 1], 1)[bottom > top + 1],
                np.stack([zero, right, bottom, bottom], 1)[bottom > top],
            ]
        )
        pixel_sizes, counts = np.repeat([[self.width, self.height], [column_count, self.row_count]], 2, 1)
        pixels = np.clip((corners + np.array([0, 1, 0, 1])) * pixel_sizes // counts, 0, pixel_sizes)
        key_shape = (_MAX_SIDE + 1,) * 4
        keys = np.unique(np.ravel_multi_index(tuple(pixels.T), key_shape), sorted=True)
        merged: list[Rectangle] = []
        for box in map(Rectangle._make, np.stack(np.unravel_index(keys, key_shape), 1).tolist()):
            if merged and merged[-1][:2] == box[:2] and box.top <= merged[-1].bottom:
                merged[-1] = merged[-1]._replace(bottom=max(merged[-1].bottom, box.bottom))
            else:
                merged.append(box)
        return merged


def _format_path(boxes: Sequence[Rectangle]) -> str:
    return "".join(
        f"M{left} {top}h{max(right - left, _MIN_MARK)}v{max(bottom - top, _MIN_MARK)}H{left}z"
        for left, right, top, bottom in boxes
    )


def _draw_operand(
    operand: Operand, accesses: Sequence[GuardedAccess], frames: Sequence[Frame], color: str
) -> Picture:
    grid, marks, is_complete = OperandGrid(operand), list[Markup](), len(accesses) <= _MAX_ACCESSES
    offsets = [(get_row_major_offset(access), guards) for access, guards in accesses[:_MAX_ACCESSES]]
    for number, frame in enumerate(frames):
        footprints = [compute_footprint(offset, guards, frame) for offset, guards in offsets]
        is_complete &= all(footprint is not None for footprint in footprints)
        boxes = [box for each in footprints if each is not None for box in grid.cover_footprint(each)]
        marks.append(tag("path", d=_format_path(boxes), fill=color, data_frame=number))
    outline = tag("rect", width=grid.width, height=grid.height, fill="none", stroke=palette.GRAY)
    shape = "×".join(map(str, operand.shape)) or "scalar"
    labels = [draw_label(truncate_start(operand.name, 20), bold=True), draw_label(shape, 11, muted=True)]
    labels += [] if is_complete else [draw_label("some accesses not drawn", 11, muted=True)]
    body = Picture(join_markup([*marks, outline]), grid.width, grid.height)
    return stack_vertically([stack_vertically(labels, 0), body], 4)


def draw_iteration_order(nest: LoopNest, frames: Sequence[Frame], width: float = 620) -> Picture:
    """Draw the elements that each of `frames` touches, as paths whose `data-frame` is the frame's index."""
    *inputs, result = list_tensor_accesses(nest).items()
    largest = sorted(inputs, key=lambda item: -item[0].size)[: _MAX_OPERANDS - 1]
    shown = (item for item in inputs if item in largest)
    pictures = [_draw_operand(*item, frames, color) for item, color in zip(shown, _COLORS)]
    return wrap_pictures([*pictures, _draw_operand(*result, frames, palette.GREEN)], width, 22)
