"""The versions of one nest. They form a tree, so a primitive that follows an undo discards nothing."""

import ast
from typing import NamedTuple

from workbench.loop_ir.nest import LoopNest
from workbench.loop_ir.primitives.recording import PRIMITIVES
from workbench.loop_ir.trace import PrimitiveCall
from workbench.support.errors import WorkbenchError
from workbench.support.formatting import format_count, format_suggestion


class NestVersion(NamedTuple):
    nest: LoopNest
    label: str


def parse_calls(text: str) -> list[PrimitiveCall]:
    """Parse a chain of calls with literal arguments, such as `split("j", 16).vectorize("j_inner")`.

    A bare name is a string, and a leading `nest = nest.` is ignored. Nothing is evaluated."""

    def parse_argument(node: ast.expr) -> str | int | None:
        return node.id if isinstance(node, ast.Name) else ast.literal_eval(node)

    calls: list[PrimitiveCall] = []
    try:
        (statement,) = ast.parse(text.strip().removeprefix(".")).body
        node = statement.value if isinstance(statement, ast.Expr | ast.Assign) else None
        while isinstance(node, ast.Call) and isinstance(function := node.func, ast.Name | ast.Attribute):
            name, inner = (
                (function.id, None) if isinstance(function, ast.Name) else (function.attr, function.value)
            )
            keywords = tuple((str(keyword.arg), parse_argument(keyword.value)) for keyword in node.keywords)
            calls.insert(0, PrimitiveCall(name, tuple(map(parse_argument, node.args)), keywords))
            node = inner
    except (SyntaxError, ValueError, TypeError):
        node, calls = None, []
    if not calls or not isinstance(node, ast.Name | None):
        raise WorkbenchError(f'Expected a call with literal arguments, such as split("j", 16), got {text!r}.')
    return calls


def _apply_call(nest: LoopNest, call: PrimitiveCall) -> LoopNest:
    if call.primitive not in PRIMITIVES:
        raise WorkbenchError(
            f"There is no primitive {call.primitive!r}. {format_suggestion(call.primitive, PRIMITIVES)}"
        )
    try:
        result: LoopNest = call.apply(nest)
    except TypeError as error:
        raise WorkbenchError(f"Cannot call {call.primitive}: {error}.") from error
    return result


class NestHistory:
    def __init__(self, nest: LoopNest) -> None:
        self.versions = [NestVersion(nest, "as opened" if nest.trace else "plain loops")]
        self.current = 0
        self.undo_stack: list[int] = []
        self.redo_stack: list[int] = []
        self._prefixes = {(): nest.unscheduled, nest.trace.calls: nest}  # nests by their trace

    @property
    def nest(self) -> LoopNest:
        return self.versions[self.current].nest

    def get_step(self, count: int) -> LoopNest:
        """Return the current version after only its first `count` primitives."""
        calls = self.nest.trace.calls[:count]
        if calls not in self._prefixes:
            self._prefixes[calls] = calls[-1].apply(self.get_step(count - 1))
        return self._prefixes[calls]

    def apply_calls(self, calls: list[PrimitiveCall], step: int) -> None:
        """Add a version that continues from step `step` of the current one. If a call fails, nothing changes."""
        nest = self.get_step(step)
        for call in calls:
            nest = _apply_call(nest, call)
        self._prefixes[nest.trace.calls] = nest
        if (traces := [version.nest.trace for version in self.versions]).count(nest.trace):
            self.select_version(traces.index(nest.trace))
            return
        label = ".".join(map(str, nest.trace[step:])).replace('"', "")
        if step < len(self.nest.trace):
            label = f"v{self.current} step {step} + {label}"
        elif self.current != len(self.versions) - 1:
            label = f"v{self.current} + {label}"
        self.versions.append(NestVersion(nest, label))
        self.select_version(len(self.versions) - 1)

    def select_version(self, number: int) -> None:
        if number not in range(len(self.versions)):
            count = format_count(len(self.versions), "version")
            raise WorkbenchError(f"The nest has {count}, so there is no version {number!r}.")
        if number != self.current:
            self.undo_stack.append(self.current)
            self.current, self.redo_stack = int(number), []

    def undo(self) -> None:
        if not self.undo_stack:
            raise WorkbenchError("There is nothing to undo in this nest.")
        self.redo_stack.append(self.current)
        self.current = self.undo_stack.pop()

    def redo(self) -> None:
        if not self.redo_stack:
            raise WorkbenchError("There is nothing to redo in this nest.")
        self.undo_stack.append(self.current)
        self.current = self.redo_stack.pop()
