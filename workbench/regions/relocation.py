"""A fast path of fusion, for a reader that copies an entire buffer, as Concat, Pad and Transpose do.

Such a reader maps each address to one destination. If no writer's loop carries between the reader's axes, the map
is affine over that writer, so only the writer's destination changes and nothing needs to be traced or recorded."""

from collections.abc import Sequence

from workbench.regions.merge import merge_regions
from workbench.regions.region import Region, View


def relocate_regions(writers: Sequence[Region], reader: Region) -> tuple[Region, ...] | None:
    """Return `writers` fused with `reader`, or None if that needs the general `fuse`.

    The caller guarantees that no element is written twice, by `writers` or by `reader`."""
    axes, dense_stride = sorted(reader.axes, key=lambda axis: axis.src), 1
    for axis in axes:
        if axis.src != dense_stride:
            return None
        dense_stride *= axis.size
    relocated = []
    for writer in writers:
        # The destination's offset and strides, which are delinearized over the reader's axes.
        terms = [writer.dst.offset - reader.src.offset, *writer.dst.strides]
        if not writer.count or not all(0 <= term < dense_stride for term in terms):
            return None
        mapped = [reader.dst.offset] + [0] * len(writer.size)
        for axis in axes:
            digits = [term // axis.src % axis.size for term in terms]
            if View(digits[0], tuple(digits[1:])).compute_bounds(writer.size)[1] >= axis.size:
                return None
            mapped = [term + digit * axis.dst for term, digit in zip(mapped, digits)]
        relocated.append(Region.create_unchecked(writer.size, writer.src, View(mapped[0], tuple(mapped[1:]))))
    return tuple(merge_regions(relocated, []))
