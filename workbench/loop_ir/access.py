"""Buffer accesses in the loop IR. The last index of a `Read` is its address: an element offset in the buffer.

Any indices before it are the tensor's own. They exist only for the printer, and are removed before emission."""

from collections.abc import Iterable, Sequence

from workbench.expr.index import Index, IndexLike, Iterator, as_index, linearize_indices
from workbench.expr.scalar import Operand, Read, Scalar

LANE = "#lane"  # the name of the iterator over a vector's lanes; no loop can have it
CACHE_LINE_BYTES = 64


def get_address(read: Read) -> Index:
    return read.subscripts[-1]


def make_access(buffer: Operand, indices: Sequence[IndexLike]) -> Read:
    """Return the access to a row-major `buffer` at `indices`."""
    return Read(buffer, (*map(as_index, indices), linearize_indices(indices, buffer.shape)))


def make_flat_access(buffer: Operand, address: IndexLike) -> Read:
    return Read(buffer, (as_index(address),))


def strip_indices(node: Scalar) -> Scalar | None:
    """A `Rewriter` callback that leaves each read with its address alone."""
    return Read(node.operand, node.subscripts[-1:]) if isinstance(node, Read) else None


def find_lane(iterators: Iterable[Iterator]) -> Iterator | None:
    return next((iterator for iterator in iterators if iterator.name == LANE), None)


def add_lanes(start: Index, lane_count: int) -> Index:
    """Return the vector index `start, start + 1, ...`, or `start` itself if `lane_count` is 1."""
    return start + Iterator(LANE, lane_count) if lane_count > 1 else start
