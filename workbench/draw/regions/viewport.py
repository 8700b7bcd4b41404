"""Selects the offsets of each buffer to display, and classifies what happens to the element at each.

A buffer is wrapped into rows. If it is large, a window of the destination is traced backward, and each earlier
buffer shows the rows and columns on those paths. No buffer is enumerated, so the cost is independent of its
size."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate
from operator import mul
from typing import Literal, NamedTuple

from workbench.draw.regions.routes import CopyRoute, compute_footprint
from workbench.regions import Hop, Region, Verdict, locate
from workbench.regions.coverage import find_duplicate_write
from workbench.regions.region import canonicalize_regions
from workbench.support.arithmetic import ceil_div
from workbench.support.errors import WorkbenchError

MAX_GRID_LINES = 16  # rows or columns of one grid
# A window also shows the lines adjacent to the required ones, unless that makes more lines than this.
_MAX_PADDED_LINES = 6
# Line counts (around the focus, at the end, where clipping is likely). The first pair that fits is used.
_PAGE_SIZES = ((6, 1), (4, 1), (2, 1), (1, 0))

ElementStatus = Literal["carried", "spare", "elsewhere", "clipped", "unwritten"]


class BufferLocation(NamedTuple):
    """An offset in the buffer at `level` of the route. The source is level 0."""

    level: int
    offset: int


@dataclass(frozen=True)
class BufferWindow:
    """Selected rows and columns of a buffer of `size` elements that is wrapped into rows of `width`."""

    size: int
    width: int
    rows: Sequence[int]
    columns: Sequence[int]

    @cached_property
    def offsets(self) -> list[int]:
        candidates = (row * self.width + column for row in self.rows for column in self.columns)
        return [offset for offset in candidates if offset < self.size]

    @property
    def height(self) -> int:
        return ceil_div(self.size, self.width)

    @property
    def is_complete(self) -> bool:
        return len(self.offsets) == self.size


class Viewport:
    """The windows of `route` around the destination offset `focus` and around the offsets in `verdict`."""

    def __init__(self, route: CopyRoute, focus: int | None = None, verdict: Verdict | None = None) -> None:
        self.route, self.verdict = route, verdict
        self.last_level = len(route.names)
        fusion = route.fusion
        # A fusion that failed before its first step has no defined semantics, so it cannot be traced.
        self.is_defined = fusion.regions is not None or bool(fusion.steps)
        self.find_hop = cache(self._find_hop_uncached)
        self.sizes = [buffer.size for buffer in route.buffers]
        if verdict is not None:
            self.sizes[0] = max(self.sizes[0], compute_footprint(reads=verdict.answer))
            self.sizes[-1] = max(self.sizes[-1], compute_footprint(writes=verdict.answer))
        if focus is None and verdict is not None:
            focus = verdict.cell
        if focus is None:
            written = canonicalize_regions(fusion.regions or fusion.chain[-1])
            focus = min((region.dst.offset for region in written), default=0)
        self.focus = focus
        self.windows = self._select_windows()
        self.locations = [
            BufferLocation(level, offset)
            for level, window in enumerate(self.windows)
            for offset in window.offsets
        ]
        self._visible = set(self.locations)
        self._reaching_destination = {
            location
            for offset in self.windows[-1].offsets
            for location in self.trace_path(BufferLocation(self.last_level, offset))
        }

    def _find_hop_uncached(self, location: BufferLocation) -> Hop | None:
        if location.level == 0 or not self.is_defined:
            return None
        return locate(self.route.fusion.chain[location.level - 1], location.offset)

    def trace_path(self, location: BufferLocation) -> list[BufferLocation]:
        """Trace `location` backward to the source, or to the unwritten location where its path ends."""
        path = [location]
        while hop := self.find_hop(path[-1]):
            path.append(BufferLocation(path[-1].level - 1, hop.src))
        return path

    def find_source_offset(self, location: BufferLocation) -> int | None:
        """Return the source offset whose element is copied to `location`, or None."""
        start = self.trace_path(location)[-1]
        return start.offset if start.level == 0 else None

    def classify_location(self, location: BufferLocation) -> ElementStatus:
        path = self.trace_path(location)
        if not self.is_defined:
            return "elsewhere"
        if path[-1].level:
            return "clipped" if len(path) > 1 else "unwritten"
        if not self._visible.issuperset(path):
            return "elsewhere"
        return "carried" if location in self._reaching_destination else "spare"

    def is_visible(self, location: BufferLocation) -> bool:
        return location in self._visible

    def find_written_offsets(self, regions: Iterable[Region], level: int) -> list[int]:
        """Return the visible offsets at `level` that `regions` write."""
        regions = tuple(regions)
        return [offset for offset in self.windows[level].offsets if locate(regions, offset)]

    def find_double_write(self) -> BufferLocation | None:
        """Return the location that is written twice and so makes the chain undefined, or None."""
        with suppress(WorkbenchError):
            for level, copy in enumerate(() if self.is_defined else self.route.fusion.chain, 1):
                if (offset := find_duplicate_write(canonicalize_regions(copy))) is not None:
                    return BufferLocation(level, offset)
        return None

    def _select_windows(self) -> list[BufferWindow]:
        widths = [self._choose_row_width(level) for level in range(self.last_level + 1)]
        size, width = self.sizes[-1], widths[-1]
        row, column = divmod(self.focus, width)
        required = [self.find_double_write()]
        if self.verdict is not None and self.verdict.found is not None:
            required.append(BufferLocation(0, self.verdict.found))
        for max_complete, (page_size, tail_size) in [
            (MAX_GRID_LINES, _PAGE_SIZES[0]),
            *((0, sizes) for sizes in _PAGE_SIZES),
        ]:
            rows = _select_page(ceil_div(size, width), row, page_size, tail_size, max_complete)
            destination = BufferWindow(
                size, width, rows, _select_page(min(width, size), column, page_size, tail_size, max_complete)
            )
            visited: list[set[int]] = [set() for _ in widths]
            for offset in destination.offsets:
                for location in self.trace_path(BufferLocation(self.last_level, offset)):
                    visited[location.level].add(location.offset)
            for location in filter(None, required):
                visited[location.level].add(location.offset)
            windows = list(map(_build_covering_window, self.sizes, widths, visited))
            if all(max(len(window.rows), len(window.columns)) <= MAX_GRID_LINES for window in windows):
                break
        return [*windows[:-1], destination if len(visited[-1]) == len(destination.offsets) else windows[-1]]

    def _choose_row_width(self, level: int) -> int:
        """Choose a row width at which the strides of the copies align with rows and columns."""
        fusion, size, shape = self.route.fusion, self.sizes[level], self.route.buffers[level].shape
        writes = fusion.chain[level - 1] if level else ()
        reads = fusion.chain[level] if level < self.last_level else ()
        fused_strides = (
            _list_strides(fusion.regions or (), "dst" if level else "src")
            if level in (0, self.last_level)
            else []
        )
        if size <= MAX_GRID_LINES**2:
            candidates = [
                *accumulate(reversed(shape), mul),
                *_list_strides(writes, "dst"),
                *_list_strides(reads, "src"),
                *fused_strides,
            ]
            fitting = (
                width for width in candidates if max(2, size / MAX_GRID_LINES) <= width <= MAX_GRID_LINES
            )
            return next(fitting, 8 if size <= 8 * MAX_GRID_LINES else MAX_GRID_LINES)
        # Rows as long as the contiguous runs reveal a channel shuffle, which rows of the last axis would hide.
        write_strides = _list_strides(canonicalize_regions(writes), "dst")
        strides = write_strides or _list_strides(canonicalize_regions(reads), "src")
        strides = (strides or fused_strides) + [length for length in shape[-1:] if length > 1]
        return next((stride for stride in strides if stride >= 4), strides[0] if strides else 8)


def _list_strides(regions: Iterable[Region], view_name: Literal["src", "dst"]) -> list[int]:
    """Return the distinct absolute strides above 1 in the view `view_name` of `regions`, in ascending order."""
    strides = {abs(getattr(axis, view_name)) for region in regions for axis in region.axes if axis.size > 1}
    return sorted(strides - {0, 1})


def _select_page(extent: int, focus: int, page_size: int, tail_size: int, max_complete: int) -> list[int]:
    """Return the page of lines that contains `focus`, and the last `tail_size` lines.

    If `extent` is at most `max_complete`, return all lines."""
    if extent <= max_complete:
        return list(range(extent))
    start = focus - focus % page_size
    return sorted({*range(start, min(start + page_size, extent)), *range(max(extent - tail_size, 0), extent)})


def _build_covering_window(size: int, width: int, offsets: Collection[int]) -> BufferWindow:
    rows = _select_lines(ceil_div(size, width), {offset // width for offset in offsets})
    return BufferWindow(
        size, width, rows, _select_lines(min(width, size), {offset % width for offset in offsets})
    )


def _select_lines(extent: int, required: set[int]) -> list[int]:
    if extent <= MAX_GRID_LINES:
        return list(range(extent))
    padded = {line + delta for line in required or {1} for delta in (-1, 0, 1) if 0 <= line + delta < extent}
    return sorted(padded if len(padded) <= _MAX_PADDED_LINES else required)
