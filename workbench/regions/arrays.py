"""Run regions on NumPy arrays, and find the destination elements that they leave unwritten."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike, NDArray

from workbench.regions.coverage import check_unique_writes, subtract_regions
from workbench.regions.merge import merge_regions
from workbench.regions.notation import validate_integers
from workbench.regions.region import Axis, Region, View, as_regions, canonicalize_regions
from workbench.regions.steps import StepBudgetError, StepRecorder
from workbench.regions.trace import split_into_nested
from workbench.support.errors import WorkbenchError


def apply(
    regions: Region | Iterable[Region], source: ArrayLike, out: NDArray[Any] | None = None
) -> NDArray[Any]:
    """Copy from `source` into `out`, and return `out`. Addresses count elements in row-major order.

    Unwritten elements keep their values. Without `out`, the result is flat, just long enough, and zeroed.

    >>> apply(Region((2,), src=(2, (-1,)), dst=(0, (2,))), [7, 8, 9])
    array([9, 0, 8])
    """
    copies = canonicalize_regions(as_regions(regions))
    check_unique_writes(copies, "The copy")
    flat_source = np.ravel(source)
    for region in copies:
        _check_bounds(region, region.src, flat_source.size, "source")
    if out is None:
        out = _allocate_zeros(
            max((region.dst.compute_bounds(region.size)[1] + 1 for region in copies), default=0),
            flat_source.dtype,
        )
    if not (isinstance(out, np.ndarray) and out.flags.carray and out.dtype == flat_source.dtype):
        raise WorkbenchError(
            f"`out` must be a writable, C-contiguous array of the source's dtype, {flat_source.dtype}."
        )
    for region in copies:
        _check_bounds(region, region.dst, out.size, "destination")
    if np.may_share_memory(flat_source, out):
        flat_source = flat_source.copy()
    for region in copies:
        _make_strided_view(out.ravel(), region, region.dst)[...] = _make_strided_view(
            flat_source, region, region.src
        )
    return out


def unwritten(regions: Region | Iterable[Region], cells: int) -> tuple[Region, ...] | None:
    """Return regions for the elements that `regions` do not write in a destination of `cells` elements.

    Each reads only source address 0, so applying them to `[fill]` pads the destination.
    Return None if the elements are too scattered to describe within the step budget.

    >>> print(*unwritten(Region((2, 2), src=(0, (2, 1)), dst=(0, (3, 1))), cells=6))
    size: 2; src: 0, 0; dst: 2, 3
    """
    (cells,) = validate_integers([cells], "Element counts (cells)")
    written = canonicalize_regions(as_regions(regions))
    full_range = canonicalize_regions([Region([cells], (0, [1]), (0, [1]))])
    for region in written:
        _check_bounds(region, region.dst, cells, "destination")
    check_unique_writes(written, "The copy")
    # With their sources discarded, the regions of a concat merge, and so do the gaps.
    covered = merge_regions(map(_make_fill_region, written), [])
    recorder = StepRecorder(1024 + 64 * len(covered))
    try:
        writers = sorted(split_into_nested(covered, recorder), key=lambda writer: -writer.count)
        gaps = subtract_regions(
            _find_gaps(writers[0], cells) if writers else full_range, writers[1:], recorder
        )
    except StepBudgetError:
        return None
    return tuple(map(_make_fill_region, merge_regions(map(_make_fill_region, gaps), [])))


def _find_gaps(region: Region, element_count: int) -> list[Region]:
    """Return the addresses that the nested `region` skips: before it, after it, and between iterations of each loop."""
    start, end = region.dst.compute_bounds(region.size)
    boxes = [(0, [Axis(start, 0, 1)]), (end + 1, [Axis(element_count - end - 1, 0, 1)])]
    inner_span = end - start + 1
    for axis, (size, _, stride) in enumerate(region.axes):
        inner_span -= (size - 1) * stride
        between = [Axis(size - 1, 0, stride), Axis(stride - inner_span, 0, 1)]
        boxes.append((start + inner_span, region.axes[:axis] + between))
    return canonicalize_regions(Region.from_axes(axes, 0, offset).get_footprint() for offset, axes in boxes)


def _make_fill_region(region: Region) -> Region:
    return Region.create_unchecked(region.size, View(0, (0,) * len(region.size)), region.dst)


def _allocate_zeros(element_count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    try:
        return np.zeros(element_count, dtype)
    except (MemoryError, ValueError):
        raise WorkbenchError(
            f"No memory for a destination of {element_count:,} elements. Check the dst offset and strides."
        ) from None


def _check_bounds(region: Region, view: View, element_count: int, buffer_name: str) -> None:
    if (last_address := view.compute_bounds(region.size)[1]) >= element_count:
        raise WorkbenchError(
            f"The region ({region}) accesses address {last_address}, "
            f"past the end of a {buffer_name} of {element_count} elements. "
            f"Pass a {buffer_name} of at least {last_address + 1}, or check the offset, strides and size."
        )


def _make_strided_view(buffer: NDArray[Any], region: Region, view: View) -> NDArray[Any]:
    return as_strided(
        buffer[view.offset :], region.size, [stride * buffer.itemsize for stride in view.strides]
    )
