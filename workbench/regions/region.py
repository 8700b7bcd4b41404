"""A region is a strided copy: `dst[dst.offset + i·dst.strides] = src[src.offset + i·src.strides]`.

Transposes, slices, pads, concats and broadcasts are all such loops over two flat buffers.
This module defines the value and the loop transformations that preserve what it copies.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.regions import notation
from workbench.support.errors import WorkbenchError
from workbench.support.rendering import render_subject

MAX_AXES = 64
MAX_REGIONS = 256
MAX_ENUMERATED_ELEMENTS = 2**25
MAX_MNN_ROWS = 2**16


class View(NamedTuple):
    """The source or destination of a copy. Calling it with an index returns the address `offset + index·strides`."""

    offset: int
    strides: tuple[int, ...]

    def __call__(self, index: Sequence[int]) -> int:
        return self.offset + sum(map(operator.mul, index, self.strides))

    def compute_bounds(self, size: Sequence[int]) -> tuple[int, int]:
        """Return the lowest and the highest address over a non-empty iteration domain of `size`."""
        low = high = self.offset
        for count, stride in zip(size, self.strides):
            if stride < 0:
                low += (count - 1) * stride
            else:
                high += (count - 1) * stride
        return low, high

    def list_addresses(self, size: Sequence[int]) -> NDArray[np.int64]:
        """Return every address over an iteration domain of `size`, in loop order."""
        count = math.prod(size)
        check_enumeration_limit(count)
        addresses = np.full(min(count, 1), self.offset, np.int64)
        for extent, stride in zip(size, self.strides) if count else ():
            addresses = np.add.outer(addresses, np.arange(extent) * stride).ravel()
        return addresses


class Axis(NamedTuple):
    """One loop of a region: its iteration count, and its source and destination strides."""

    size: int
    src: int
    dst: int


@dataclass(frozen=True, slots=True, init=False)
class Region:
    """A strided copy of any rank. Offsets and strides count elements; strides may be zero or negative.

    >>> print(Region((3, 2), src=(0, (1, 3)), dst=(0, (2, 1))))  # transposes a 2 × 3 matrix
    size: 3, 2; src: 0, 1, 3; dst: 0, 2, 1
    """

    size: tuple[int, ...]
    src: View
    dst: View

    def __init__(
        self, size: Iterable[int], src: tuple[int, Iterable[int]], dst: tuple[int, Iterable[int]]
    ) -> None:
        self._set_fields(
            notation.validate_integers(size, "Sizes"), _validate_view(src, "src"), _validate_view(dst, "dst")
        )
        _validate_region(self)

    def _set_fields(self, size: tuple[int, ...], src: View, dst: View) -> None:
        object.__setattr__(self, "size", size)
        object.__setattr__(self, "src", src)
        object.__setattr__(self, "dst", dst)

    @classmethod
    def create_unchecked(cls, size: tuple[int, ...], src: View, dst: View) -> Region:
        """Construct a region without validation. Use it only for values derived from valid regions."""
        region = object.__new__(cls)
        region._set_fields(size, src, dst)
        return region

    @classmethod
    def from_axes(cls, axes: Sequence[Axis], src_offset: int, dst_offset: int) -> Region:
        """Construct a region from `axes`, outermost first. Like `create_unchecked`, it does not validate."""
        size, src, dst = zip(*axes) if axes else ((), (), ())
        return cls.create_unchecked(size, View(src_offset, src), View(dst_offset, dst))

    @classmethod
    def from_mnn(cls, numbers: Iterable[int]) -> Region:
        """Construct a region from MNN's 11 integers: src offset, 3 strides, dst offset, 3 strides, 3 sizes."""
        return cls(*notation.parse_mnn_row(numbers))

    @classmethod
    def from_views(cls, src: NDArray[Any], dst: NDArray[Any] | None = None) -> Region:
        """Return the region that performs `dst[...] = src`; without `dst`, the one that makes `src` contiguous.

        Addresses are relative to the start of each view's base array.

        >>> print(Region.from_views(np.zeros((2, 3)).T[1:]))
        size: 2, 2; src: 1, 1, 3; dst: 0, 2, 1
        """
        src_view = _get_array_view(src)
        if dst is None:
            return cls(src.shape, src_view, make_row_major_view(src.shape))
        dst_view = _get_array_view(dst)
        try:
            broadcast_src = np.broadcast_to(src, dst.shape)
        except ValueError:
            raise WorkbenchError(
                f"A view of shape {src.shape} cannot be copied into one of shape {dst.shape}. "
                "Pass views of one shape, or a src that broadcasts to dst."
            ) from None
        return cls(dst.shape, (src_view.offset, _get_array_view(broadcast_src).strides), dst_view)

    @classmethod
    def parse_all(cls, text: str) -> tuple[Region, ...]:
        """Parse every region in `text`: MNN log lines (`size: ...; src: ...; dst: ...`) or C initializer rows."""
        return tuple(notation.parse_regions(text, cls))

    @classmethod
    def parse(cls, text: str) -> Region:
        """Parse `text`, which must contain exactly one region. `parse(str(region)) == region`."""
        regions = cls.parse_all(text)
        if len(regions) > 1:
            raise WorkbenchError(
                f"The text contains {len(regions)} regions. Pass one, or parse all of them with Region.parse_all."
            )
        return regions[0]

    def __str__(self) -> str:
        return notation.format_log_line(self.size, self.src, self.dst)

    def _repr_svg_(self) -> str:
        return render_subject(self)

    def to_mnn(self) -> list[list[int]]:
        """Return rows of 11 integers for the same copy: one, or several if more than 3 loops are needed."""
        if max(self.src.compute_bounds(self.size) + self.dst.compute_bounds(self.size) + self.size) >= 2**31:
            raise WorkbenchError("MNN's addresses have 32 bits, too few for this copy. Keep it as a Region.")
        region = self if len(self.size) <= 3 else self.canonical()
        axes = [Axis(1, 1, 1)] * (3 - len(region.size)) + region.axes
        # Keep the three longest loops and unroll the others, which minimizes the number of rows.
        longest = sorted(sorted(range(len(axes)), key=lambda axis: axes[axis].size)[-3:])
        inner = Region.from_axes([axes[axis] for axis in longest], 0, 0)
        unrolled_ranges = [range(1 if axis in longest else loop.size) for axis, loop in enumerate(axes)]
        if (row_count := math.prod(map(len, unrolled_ranges))) > MAX_MNN_ROWS:
            raise WorkbenchError(
                f"With 3 loops per row, this region needs {row_count:,} rows; the limit is {MAX_MNN_ROWS:,}. "
                "Keep it as a Region, which has any rank."
            )
        return [
            [region.src(index), *inner.src.strides, region.dst(index), *inner.dst.strides, *inner.size]
            for index in product(*unrolled_ranges)
        ]

    @property
    def axes(self) -> list[Axis]:
        """The loops, outermost first."""
        return list(map(Axis, self.size, self.src.strides, self.dst.strides))

    @property
    def count(self) -> int:
        """The number of elements copied."""
        return math.prod(self.size)

    def list_addresses(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the source and the destination address of every element, in loop order."""
        return self.src.list_addresses(self.size), self.dst.list_addresses(self.size)

    def get_footprint(self) -> Region:
        """Return the set of addresses that this region writes, as the region that copies each of them to itself."""
        return Region.create_unchecked(self.size, self.dst, self.dst)

    def canonical(self) -> Region:
        """Return the same copy with the fewest loops, and destination strides that are positive and decreasing.

        Loops of size 1 are dropped, and two loops that are contiguous in both source and destination are fused.
        One loop always remains, even for one element or none.
        """
        if 0 in self.size:
            return Region.from_axes([Axis(0, 1, 1)], 0, 0)
        src_offset, dst_offset = self.src.offset, self.dst.offset
        normalized_axes = []
        for size, src, dst in zip(self.size, self.src.strides, self.dst.strides):
            if size == 1:
                continue
            if dst < 0:
                src_offset += (size - 1) * src
                dst_offset += (size - 1) * dst
                src, dst = -src, -dst
            normalized_axes.append((dst, src, size))
        axes: list[Axis] = []
        for dst, src, size in sorted(normalized_axes):
            for position, inner in enumerate(axes):
                if dst == inner.dst * inner.size and src == inner.src * inner.size:
                    axes[position] = Axis(inner.size * size, inner.src, inner.dst)
                    break
            else:
                axes.append(Axis(size, src, dst))
        return Region.from_axes(axes[::-1] or [Axis(1, 1, 1)], src_offset, dst_offset)

    def slice_axis(self, axis: int, start: int, stop: int) -> Region:
        """Return the subregion in which loop `axis` runs over `range(start, stop)`."""
        src, dst = self.src, self.dst
        return Region.create_unchecked(
            (*self.size[:axis], stop - start, *self.size[axis + 1 :]),
            View(src.offset + start * src.strides[axis], src.strides),
            View(dst.offset + start * dst.strides[axis], dst.strides),
        )

    def tile_axis(self, axis: int, tile: int) -> Region:
        """Split loop `axis` in two, the inner of size `tile`. Iterations after the last full tile are dropped."""
        axes = self.axes
        size, src, dst = axes[axis]
        axes[axis : axis + 1] = Axis(size // tile, src * tile, dst * tile), Axis(tile, src, dst)
        return Region.from_axes(axes, self.src.offset, self.dst.offset)


def make_row_major_view(shape: Sequence[int]) -> View:
    """Return the view of a C-contiguous array of `shape`."""
    return View(0, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))


def canonicalize_regions(regions: Iterable[Region]) -> list[Region]:
    """Return the canonical form of each non-empty region in `regions`."""
    return [region.canonical() for region in regions if region.count]


def check_enumeration_limit(count: int) -> None:
    """Raise if enumerating `count` elements would take too much memory."""
    if count > MAX_ENUMERATED_ELEMENTS:
        raise WorkbenchError(
            f"This requires enumerating {count:,} elements; the limit is {MAX_ENUMERATED_ELEMENTS:,}. "
            "Try the same pattern with smaller sizes."
        )


def as_regions(value: Region | Iterable[Region]) -> tuple[Region, ...]:
    """Validate `value`, one region or several that share their two buffers, and return it as a tuple."""
    regions = tuple(islice(value, MAX_REGIONS + 1)) if isinstance(value, Iterable) else (value,)
    for region in regions:
        if not isinstance(region, Region):
            raise WorkbenchError(
                f"Expected a Region or a list of them, got a {type(region).__name__}. "
                "Create one with Region.from_mnn(eleven_integers) or Region.parse(text)."
            )
    if len(regions) > MAX_REGIONS:
        raise WorkbenchError(f"One copy may have at most {MAX_REGIONS} regions. Split them into groups.")
    return regions


def _validate_view(view: tuple[int, Iterable[int]], name: str) -> View:
    try:
        offset, strides = view
    except (TypeError, ValueError):
        raise WorkbenchError(f"{name} must be (offset, strides), for example (0, (4, 1)).") from None
    (offset,) = notation.validate_integers([offset], f"Offsets ({name})")
    return View(offset, notation.validate_integers(strides, f"Strides ({name})"))


def _get_array_view(array: NDArray[Any]) -> View:
    if not isinstance(array, np.ndarray):
        raise WorkbenchError(f"Expected a NumPy array or view, got a {type(array).__name__}.")
    base_array = array
    base: Any = array
    # `as_strided` puts an object that is not an array between a view and its base array.
    while (base := getattr(base, "base", None)) is not None:
        base_array = base if isinstance(base, np.ndarray) else base_array
    if not base_array.flags.c_contiguous:
        raise WorkbenchError("The base array must be row-major. Take views of np.ascontiguousarray(array).")
    start = array.ctypes.data - base_array.ctypes.data
    if not array.itemsize or any(byte_count % array.itemsize for byte_count in (start, *array.strides)):
        raise WorkbenchError(
            "The view's offset and strides must be multiples of its item size. Use a plain array."
        )
    return View(start // array.itemsize, tuple(stride // array.itemsize for stride in array.strides))


def _validate_region(region: Region) -> None:
    size = region.size
    if len(size) > MAX_AXES:
        raise WorkbenchError(f"This region has {len(size)} loops; the limit is {MAX_AXES}.")
    if any(count < 0 for count in size):
        raise WorkbenchError(
            f"The size {size} is negative. Sizes count iterations; to iterate backwards, negate a stride."
        )
    for name, view in ("src", region.src), ("dst", region.dst):
        if len(view.strides) != len(size):
            raise WorkbenchError(
                f"There are {len(size)} sizes but {len(view.strides)} {name} strides. "
                f"Pass {name} as an offset and one stride for each size."
            )
        low, high = view.compute_bounds(size) if region.count else (0, 0)
        if low < 0:
            raise WorkbenchError(
                f"The {name} view includes address {low}, which is below zero. "
                f"Raise the {name} offset to at least {view.offset - low}, or check the strides."
            )
        if max(high, region.count) >= notation.INTEGER_LIMIT:
            raise WorkbenchError("The addresses do not fit in 64 bits. Check the sizes and strides.")
