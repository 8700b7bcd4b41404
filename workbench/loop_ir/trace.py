"""A trace: the schedule primitives applied to a loop nest, as data. It prints as Python and replays on any nest."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, overload

Argument = str | int | bool | None


@dataclass(frozen=True, repr=False)
class PrimitiveCall:
    """One application of a primitive."""

    primitive: str
    arguments: tuple[Argument, ...] = ()
    keywords: tuple[tuple[str, Argument], ...] = ()

    def apply(self, nest: Any) -> Any:
        return getattr(nest, self.primitive)(*self.arguments, **dict(self.keywords))

    def __repr__(self) -> str:
        keywords = (f"{name}={_format_argument(value)}" for name, value in self.keywords)
        return f"{self.primitive}({', '.join([*map(_format_argument, self.arguments), *keywords])})"


def _format_argument(value: Argument) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


@dataclass(frozen=True, repr=False)
class Trace(Sequence[PrimitiveCall]):
    calls: tuple[PrimitiveCall, ...] = ()

    @overload
    def __getitem__(self, index: int) -> PrimitiveCall: ...
    @overload
    def __getitem__(self, index: slice) -> "Trace": ...
    def __getitem__(self, index: int | slice) -> "PrimitiveCall | Trace":
        return Trace(self.calls[index]) if isinstance(index, slice) else self.calls[index]

    def __iter__(self) -> Iterator[PrimitiveCall]:
        return iter(self.calls)

    def __len__(self) -> int:
        return len(self.calls)

    def replay[Nest](self, nest: Nest) -> Nest:
        """Return `nest` after each call of this trace."""
        for call in self.calls:
            nest = call.apply(nest)
        return nest

    def __repr__(self) -> str:
        return "\n".join(f"nest = nest.{call}" for call in self.calls)
