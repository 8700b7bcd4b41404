"""Buffer layouts. A tensor is a strided view of a storage, and scratch storages share one arena.

Inside a program, the schedule chooses the order of a tensor's axes in memory."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from workbench.expr.index import compute_dense_strides
from workbench.expr.scalar import Array, Operand, Read, Shape
from workbench.graph.ir import Tensor
from workbench.lowering.statements import Statement

ALIGNMENT = 64
OVERREAD_BYTES = 256  # padding after scratch and packed storage, so a partial vector can be loaded unmasked


@dataclass(frozen=True, eq=False)
class Storage:
    """External storage is an array that changes with each call: an input, an output or an opaque node's.

    Each thread has a private instance of local storage."""

    name: str
    kind: Literal["external", "constant", "packed", "scratch", "local"]
    nbytes: int
    constant: Tensor | None = None

    @cached_property
    def value(self) -> Array | None:
        """The constant's array. Planning never reads it, so lazy constants stay unevaluated."""
        return self.constant.value if self.constant else None

    @property
    def allows_overread(self) -> bool:
        return self.kind in ("packed", "scratch", "local")


@dataclass(frozen=True)
class BufferView:
    storage: Storage
    offset: int
    strides: tuple[int, ...]


def ordered_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Return dense strides for `shape` with its axes stored in `order`, outermost first."""
    strides = dict(zip(order, compute_dense_strides([shape[axis] for axis in order])))
    return tuple(strides[axis] for axis in range(len(shape)))


class BufferLayouts:
    """The view of each tensor. An input of Concat or Pad aliases its slice of the result, so it needs no copy."""

    def __init__(
        self,
        statements: Iterable[Statement],
        external: Iterable[Operand],
        constants: Mapping[Operand, Tensor],
        dense: Collection[Operand],
        unaliased: Collection[Operand] = (),
    ) -> None:
        """`dense` tensors are row-major and may be addressed flat. `unaliased` tensors never alias another's
        slice."""
        storages = {operand: Storage(operand.name, "scratch", operand.nbytes) for operand in dense}
        storages |= {operand: Storage(operand.name, "external", operand.nbytes) for operand in external}
        storages |= {
            operand: Storage(operand.name, "constant", operand.nbytes, tensor)
            for operand, tensor in constants.items()
        }
        storages |= {operand.flat: storages[operand] for operand in dense}
        self._views = {
            operand: BufferView(storage, 0, compute_dense_strides(operand.shape))
            for operand, storage in storages.items()
        }
        self.local: dict[Operand, Shape] = {}  # the block shape of each thread-local tensor
        self._parents: dict[Operand, tuple[Operand, list[int]]] = {}
        for statement in statements:
            if (
                not isinstance(source := statement.body, Read)
                or source.operand in self._views
                or source.operand in unaliased
            ):
                continue
            is_full_copy = (
                statement.size == source.operand.size and source.operand.rank == statement.target.operand.rank
            )
            shifts = [
                target_index - source_index
                for target_index, source_index in zip(statement.target.subscripts, source.subscripts)
            ]
            if is_full_copy and not any(shift.terms for shift in shifts):
                self._parents.setdefault(
                    source.operand, (statement.target.operand, [shift.offset for shift in shifts])
                )

    def _list_ancestors(self, operand: Operand) -> list[Operand]:
        """Return `operand` and the tensors that contain it, up to the first that has a view."""
        ancestors = [operand]
        while ancestors[-1] not in self._views and ancestors[-1] in self._parents:
            ancestors.append(self._parents[ancestors[-1]][0])
        return ancestors

    def needs_layout(self, operand: Operand) -> bool:
        """Return whether the axis order of `operand` is still unassigned."""
        return self._list_ancestors(operand)[-1] not in self._views

    def is_standalone(self, operand: Operand) -> bool:
        """Return whether `operand` has no view yet and aliases no other tensor."""
        return operand not in self._views and operand not in self._parents

    def is_constant(self, operand: Operand) -> bool:
        return operand in self._views and self._views[operand].storage.kind == "constant"

    def find_root(self, operand: Operand) -> Operand:
        return self._list_ancestors(operand)[-1]

    def preview_layout(self, operand: Operand, order: Sequence[int]) -> BufferView:
        """Return the view that `assign_layout` would give the root of `operand`, for comparing axis orders."""
        root = self._list_ancestors(operand)[-1]
        allocated = Operand(root.name, self.local.get(root, root.shape), root.dtype)
        storage = Storage(root.name, "local" if root in self.local else "scratch", allocated.nbytes)
        return BufferView(storage, 0, ordered_strides(allocated.shape, order))

    def assign_layout(self, operand: Operand, order: Sequence[int]) -> None:
        root = self._list_ancestors(operand)[-1]
        self._views[root] = self.preview_layout(root, order)

    def __getitem__(self, operand: Operand) -> BufferView:
        for inner in reversed(self._list_ancestors(operand)[:-1]):
            outer, starts = self._parents[inner]
            view = self._views[outer]
            offset = view.offset + sum(start * stride for start, stride in zip(starts, view.strides))
            self._views[inner] = BufferView(view.storage, offset, view.strides)
        return self._views[operand]
