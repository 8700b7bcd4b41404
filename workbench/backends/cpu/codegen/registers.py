"""Register buffers as SSA values. Each vector of a buffer is one variable, named by its constant offset."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from workbench.backends.cpu.codegen.llvm_builder import FunctionBuilder, LlvmValue, make_vector_literal
from workbench.expr.index import Iterator
from workbench.expr.scalar import Operand, Read
from workbench.loop_ir.access import find_lane

Key = tuple[Operand, int]


def round_lanes(lane_count: int) -> int:
    """Return the lanes of the register that holds `lane_count` elements: the next power of two."""
    return 1 << (lane_count - 1).bit_length()


def get_vector_width(lane: Iterator | None) -> int:
    return 1 if lane is None else round_lanes(lane.extent)


def count_lanes(access: Read) -> int:
    lane = find_lane(access.iterators)
    return 1 if lane is None else lane.extent


def resize_vector(function: FunctionBuilder, value: LlvmValue, width: int) -> LlvmValue:
    """Return the first `width` lanes of `value`. Lanes that it lacks are undefined, unless it is a scalar."""
    if value.type.lanes in (1, width):
        return function.splat_scalar(value, width)
    if width == 1:
        return function.extract_lane(value, 0)
    return function.emit_shuffle(
        value, None, [lane if lane < value.type.lanes else None for lane in range(width)]
    )


def blend_prefix(function: FunctionBuilder, new: LlvmValue, old: LlvmValue, lane_count: int) -> LlvmValue:
    """Return `old` with its first `lane_count` lanes taken from `new`."""
    width = old.type.lanes
    new = resize_vector(function, new, width)
    if lane_count >= width:
        return new
    return function.emit_select(
        make_vector_literal([lane < lane_count for lane in range(width)], "i1"), new, old
    )


class Register(NamedTuple):
    value: LlvmValue
    lane_count: int  # the lanes in use; the first store fixes it


class RegisterFile:
    def __init__(self, function: FunctionBuilder) -> None:
        self._function = function
        self._buffers: dict[Operand, dict[int, Register]] = {}

    def allocate(self, buffer: Operand) -> None:
        self._buffers[buffer] = {}

    def release_buffer(self, buffer: Operand) -> None:
        del self._buffers[buffer]

    def contains(self, access: Read) -> bool:
        return access.operand in self._buffers

    def list_vectors(self, first: Read, count: int) -> list[Register]:
        """Return the variables that hold `count` elements from `first` on."""
        start = first.subscripts[0].offset
        return [
            register
            for offset, register in self._buffers[first.operand].items()
            if 0 <= offset - start < count
        ]

    def read(self, access: Read) -> LlvmValue:
        register = self._buffers[access.operand][access.subscripts[0].offset]
        return resize_vector(self._function, register.value, round_lanes(count_lanes(access)))

    def write(self, access: Read, value: LlvmValue, condition: LlvmValue | None = None) -> None:
        """Set the lanes of `access` in which `condition` holds. The first write to a variable sets them all."""
        variables = self._buffers[access.operand]
        offset = access.subscripts[0].offset
        lane_count = count_lanes(access)
        value = self._function.splat_scalar(value, round_lanes(lane_count))
        if (old := variables.get(offset)) is None:
            variables[offset] = Register(value, lane_count)
            return
        if condition is not None:
            value = self._function.emit_select(condition, value, self.read(access))
        if lane_count < old.lane_count:
            value = blend_prefix(self._function, value, old.value, lane_count)
        variables[offset] = old._replace(value=value)

    def select_live(self, accesses: Iterable[Read]) -> list[Key]:
        """Return the variables among `accesses` that have a value now."""
        keys = dict.fromkeys((access.operand, access.subscripts[0].offset) for access in accesses)
        return [(buffer, offset) for buffer, offset in keys if offset in self._buffers.get(buffer, ())]

    def get_values(self, keys: Iterable[Key]) -> list[LlvmValue]:
        return [self._buffers[buffer][offset].value for buffer, offset in keys]

    def set_values(self, keys: Iterable[Key], values: Sequence[LlvmValue]) -> None:
        for (buffer, offset), value in zip(keys, values):
            self._buffers[buffer][offset] = self._buffers[buffer][offset]._replace(value=value)
