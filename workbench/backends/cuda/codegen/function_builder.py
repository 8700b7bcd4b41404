"""Collects the lines of one CUDA C function. It names variables, and writes each constant expression once a scope."""

import re
from collections import Counter
from collections.abc import Generator
from contextlib import contextmanager

_VARIABLE = re.compile(r"[a-z_]+_\d+")
_CONSTANT_DECLARATION = re.compile(r" *const [a-z ]+ ([a-z_]+_\d+) =")


class CudaFunctionBuilder:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._scopes: list[dict[str, str]] = [{}]  # the variable that holds each expression
        self._stem_counts = Counter[str]()

    @property
    def depth(self) -> int:
        return len(self._scopes)

    def add_line(self, text: str) -> None:
        self._lines.append("  " * self.depth + text)

    def make_name(self, stem: str) -> str:
        # Users name loops in formulas, so only ASCII letters reach the code.
        stem = "_".join(re.findall("[a-z]+", stem.lower()))[-24:].strip("_") or "i"
        self._stem_counts[stem] += 1
        return f"{stem}_{self._stem_counts[stem]}"

    def define_constant(self, c_type: str, expression: str, stem: str) -> str:
        """Return the name of a variable that holds `expression`, which must read no memory."""
        key = f"{c_type} {expression}"
        for scope in self._scopes:
            if key in scope:
                return scope[key]
        name = self._scopes[-1][key] = self.make_name(stem)
        self.add_line(f"const {c_type} {name} = {expression};")
        return name

    @contextmanager
    def open_block(self, header: str) -> Generator[None, None, None]:
        self.add_line(f"{header} {{")
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.add_line("}")

    def get_lines(self) -> list[str]:
        """Return the lines, without the constants that nothing uses."""
        kept, used = [], set[str]()
        for line in reversed(self._lines):
            if not (declaration := _CONSTANT_DECLARATION.match(line)) or declaration[1] in used:
                kept.append(line)
                used.update(_VARIABLE.findall(line))
        return kept[::-1]
