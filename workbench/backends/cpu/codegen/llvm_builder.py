"""A small builder of LLVM IR text, with structured loops.

It hoists each instruction without side effects to the outermost loop that defines its operands, and emits it once. A
kernel needs no other optimization before instruction selection, so no LLVM pass is run on it."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

_SUFFIXES = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}


class LlvmType(NamedTuple):
    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    def with_element(self, element: str) -> "LlvmType":
        return LlvmType(element, self.lanes)

    @property
    def suffix(self) -> str:
        """The type's suffix in the name of an overloaded intrinsic."""
        return (f"v{self.lanes}" if self.lanes > 1 else "") + _SUFFIXES.get(self.element, self.element)


I64, POINTER = LlvmType("i64"), LlvmType("ptr")


@dataclass(frozen=True)
class LlvmValue:
    name: str
    type: LlvmType
    depth: int = 0  # of the loop in which it is defined

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def _format_constant(number: float, element: str) -> str:
    if element == "float":
        number = struct.unpack("f", struct.pack("f", number))[0]
    if element in ("float", "double"):
        return "0x" + struct.pack(">d", number).hex().upper()
    half = 1 << int(element[1:]) - 1
    return str(bool(number)).lower() if element == "i1" else str((int(number) + half) % (2 * half) - half)


def make_literal(number: float, value_type: LlvmType = I64) -> LlvmValue:
    text = _format_constant(number, value_type.element)
    return LlvmValue(text if value_type.lanes == 1 else f"splat ({value_type.element} {text})", value_type)


def make_vector_literal(numbers: Sequence[int | None], element: str) -> LlvmValue:
    """Return a constant vector of `numbers`, in which None is a poison lane."""
    lanes = ", ".join(f"{element} {'poison' if n is None else _format_constant(n, element)}" for n in numbers)
    return LlvmValue(f"<{lanes}>", LlvmType(element, len(numbers)))


@dataclass
class _Scope:
    label: str
    min_depth: int  # nothing is hoisted out of a conditional
    lines: list[str] = field(default_factory=list)
    values_by_text: dict[str, LlvmValue] = field(default_factory=dict)


@dataclass
class LoopState:
    """Set `values` to what the next iteration receives. After the loop they are its results."""

    counter: LlvmValue
    values: list[LlvmValue]


class FunctionBuilder:
    def __init__(self, header: str, lanes: int = 1) -> None:
        self._header, self.lanes = header, lanes  # those of one register; a vector may take several
        self._scopes = [_Scope("entry", 0, ["entry:"])]
        self._count, self._is_hoisting_disabled = 0, False
        self.declarations: dict[str, None] = {}

    def _generate_name(self, prefix: str = "") -> str:
        self._count += 1
        return f"{prefix or 't'}{self._count}"

    def _find_hoist_depth(self, operands: Sequence[LlvmValue]) -> int:
        return max([self._scopes[-1].min_depth, *(operand.depth for operand in operands)])

    def emit_pure(self, value_type: LlvmType, text: str, *operands: LlvmValue) -> LlvmValue:
        depth = len(self._scopes) - 1 if self._is_hoisting_disabled else self._find_hoist_depth(operands)
        for scope in () if self._is_hoisting_disabled else self._scopes[: depth + 1]:
            if text in scope.values_by_text:
                return scope.values_by_text[text]
        scope = self._scopes[depth]
        value = scope.values_by_text[text] = LlvmValue(f"%{self._generate_name()}", value_type, depth)
        scope.lines.append(f"  {value.name} = {text}")
        return value

    def emit_effect(self, text: str, *dependencies: LlvmValue) -> None:
        """Emit an instruction with no result. With `dependencies`, hoist it to the loop that defines them."""
        scope = self._scopes[self._find_hoist_depth(dependencies) if dependencies else -1]
        if not dependencies or f"  {text}" not in scope.lines:
            scope.lines.append(f"  {text}")

    def emit_binary(self, op: str, left: LlvmValue, right: LlvmValue | float) -> LlvmValue:
        right = right if isinstance(right, LlvmValue) else make_literal(right, left.type)
        value_type = left.type.with_element("i1") if "cmp" in op else left.type
        return self.emit_pure(value_type, f"{op} {left}, {right.name}", left, right)

    def emit_select(
        self, condition: LlvmValue, if_true: LlvmValue | float, if_false: LlvmValue | float
    ) -> LlvmValue:
        value_type = next(value.type for value in (if_true, if_false) if isinstance(value, LlvmValue))
        first, second = (
            value if isinstance(value, LlvmValue) else make_literal(value, value_type)
            for value in (if_true, if_false)
        )
        return self.emit_pure(value_type, f"select {condition}, {first}, {second}", condition, first, second)

    def emit_conversion(self, op: str, value: LlvmValue, element: str) -> LlvmValue:
        return self.emit_pure(
            value.type.with_element(element), f"{op} {value} to {value.type.with_element(element)}", value
        )

    def emit_call(self, name: str, value_type: LlvmType, *args: LlvmValue) -> LlvmValue:
        self.declarations[f"declare {value_type} @{name}({', '.join(str(arg.type) for arg in args)})"] = None
        return self.emit_pure(value_type, f"call {value_type} @{name}({', '.join(map(str, args))})", *args)

    def call_intrinsic(self, name: str, first: LlvmValue, *rest: LlvmValue | float) -> LlvmValue:
        args = [arg if isinstance(arg, LlvmValue) else make_literal(arg, first.type) for arg in rest]
        return self.emit_call(f"llvm.{name}.{first.type.suffix}", first.type, first, *args)

    def emit_shuffle(
        self, first: LlvmValue, second: LlvmValue | None, lanes: Sequence[int | None]
    ) -> LlvmValue:
        second = second or LlvmValue("poison", first.type)
        text = f"shufflevector {first}, {second}, {make_vector_literal(lanes, 'i32')}"
        return self.emit_pure(LlvmType(first.type.element, len(lanes)), text, first, second)

    def extract_lane(self, vector: LlvmValue, lane: int) -> LlvmValue:
        if vector.type.lanes == 1:
            return vector
        return self.emit_pure(LlvmType(vector.type.element), f"extractelement {vector}, i32 {lane}", vector)

    def build_vector(self, values: Sequence[LlvmValue], lanes: int) -> LlvmValue:
        """Return a vector of `lanes` elements: `values`, followed by zeros."""
        if lanes == 1:
            return values[0]
        vector = LlvmValue("zeroinitializer", LlvmType(values[0].type.element, lanes))
        for lane, value in enumerate(values):
            vector = self.emit_pure(
                vector.type, f"insertelement {vector}, {value}, i32 {lane}", vector, value
            )
        return vector

    def splat_scalar(self, value: LlvmValue, lanes: int) -> LlvmValue:
        if value.type.lanes == lanes:
            return value
        if not value.name.startswith("%"):
            return LlvmValue(f"splat ({value})", LlvmType(value.type.element, lanes))
        return self.emit_shuffle(self.build_vector([value], lanes), None, [0] * lanes)

    def offset_pointer(self, pointer: LlvmValue, element: str, offset: LlvmValue) -> LlvmValue:
        return self.emit_pure(POINTER, f"getelementptr {element}, {pointer}, {offset}", pointer, offset)

    def emit_load(self, pointer: LlvmValue, value_type: LlvmType, alignment: int = 8) -> LlvmValue:
        """Load from memory that the function never writes. The load may be hoisted and shared."""
        return self.emit_pure(value_type, f"load {value_type}, {pointer}, align {alignment}", pointer)

    @contextmanager
    def disable_hoisting(self) -> Iterator[None]:
        """Emit instructions in program order within this context, as loads from mutable memory require."""
        self._is_hoisting_disabled = True
        yield
        self._is_hoisting_disabled = False

    @contextmanager
    def open_loop(
        self,
        name: str,
        start: LlvmValue,
        stop: LlvmValue,
        carried: Sequence[LlvmValue] = (),
        may_be_empty: bool = False,
    ) -> Iterator[LoopState]:
        """Open a loop from `start` to `stop`. It runs at least once unless `may_be_empty` is set."""
        # Users name iterators in formulas, so only plain letters are used in labels.
        name = "".join(c for c in name if c.isascii() and c.isalpha()) or "loop"
        outer, depth, label = self._scopes[-1], len(self._scopes), self._generate_name(f"{name}.")
        inner = _Scope(label, depth if may_be_empty else outer.min_depth)
        is_nonempty = self.emit_binary("icmp slt", start, stop) if may_be_empty else None
        counter = LlvmValue(f"%{label}.at", I64, depth)
        carried_phis = [LlvmValue(f"%{self._generate_name('acc')}", value.type, depth) for value in carried]
        state = LoopState(counter, list(carried_phis))
        self._scopes.append(inner)
        yield state
        next_counter = self.emit_binary("add nuw nsw", counter, 1)
        continues = self.emit_binary("icmp slt", next_counter, stop)
        self._scopes.pop()
        phis = [
            f"  {phi.name} = phi {phi.type} [ {initial.name}, %{outer.label} ], [ {updated.name}, %{inner.label} ]"
            for phi, initial, updated in zip(
                [counter, *carried_phis], [start, *carried], [next_counter, *state.values]
            )
        ]
        entry_label, outer.label = outer.label, f"{label}.done"
        jump = (
            f"  br {is_nonempty}, label %{label}, label %{outer.label}"
            if is_nonempty
            else f"  br label %{label}"
        )
        outer.lines += [jump, f"{label}:", *phis, *inner.lines]
        outer.lines += [f"  br {continues}, label %{label}, label %{outer.label}", f"{outer.label}:"]
        state.values = self._emit_merge_phis(
            carried if is_nonempty else state.values, state.values, entry_label, inner.label
        )

    def _emit_merge_phis(
        self, skipped: Sequence[LlvmValue], computed: Sequence[LlvmValue], entry_label: str, body_label: str
    ) -> list[LlvmValue]:
        """Return the values after a block: `skipped` on the edge from `entry_label`, `computed` from `body_label`."""
        merged, depth = [], len(self._scopes) - 1
        for old, new in zip(skipped, computed):
            merged.append(
                replace(new, depth=depth)
                if old is new
                else LlvmValue(f"%{self._generate_name('acc')}", new.type, depth)
            )
            if old is not new:
                incoming = f"[ {old.name}, %{entry_label} ], [ {new.name}, %{body_label} ]"
                self._scopes[-1].lines.append(f"  {merged[-1].name} = phi {new.type} {incoming}")
        return merged

    @contextmanager
    def open_conditional(
        self, condition: LlvmValue, carried: Sequence[LlvmValue] = ()
    ) -> Iterator[list[LlvmValue]]:
        """Open a conditional block. Set the items of the list to their new values; afterwards they are the results."""
        outer, label, values = self._scopes[-1], self._generate_name("if"), list(carried)
        inner = _Scope(label, len(self._scopes))
        self._scopes.append(inner)
        yield values
        self._scopes.pop()
        entry_label, outer.label = outer.label, f"{label}.done"
        outer.lines += [f"  br {condition}, label %{label}, label %{outer.label}", f"{label}:", *inner.lines]
        outer.lines += [f"  br label %{outer.label}", f"{outer.label}:"]
        values[:] = self._emit_merge_phis(carried, values, entry_label, inner.label)

    def emit_fence(self) -> None:
        """Emit a compiler barrier, so that later loads do not reuse earlier ones and extend their live ranges."""
        self._scopes[-1].values_by_text.clear()
        self.emit_effect('call void asm sideeffect "", "~{memory}"()')

    def get_stack_slot(self, value_type: LlvmType) -> LlvmValue:
        """Return a stack slot that receives discarded stores of `value_type`."""
        name = f"%slot.{value_type.suffix}"
        if (line := f"  {name} = alloca {value_type}") not in self._scopes[0].lines:
            self._scopes[0].lines.insert(1, line)
        return LlvmValue(name, POINTER)

    def get_zero_buffer(self) -> LlvmValue:
        """Return a pointer to constant zeros, which replaces the address of a load whose guard fails."""
        self.declarations["@zeros = internal constant [256 x i8] zeroinitializer, align 64"] = None
        return LlvmValue("@zeros", POINTER)

    def emit_prefetch(self, pointer: LlvmValue) -> None:
        """Prefetch the cache line at `pointer`. A prefetch never faults."""
        self.declarations["declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"] = None
        self.emit_effect(f"call void @llvm.prefetch.p0({pointer}, i32 0, i32 2, i32 1)")

    def __str__(self) -> str:
        body = "\n".join(self._scopes[0].lines)
        return f"{self._header} {{\n{body}\n  ret void\n}}\n" + "".join(
            f"{line}\n" for line in self.declarations
        )
