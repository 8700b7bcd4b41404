"""Hash-consing: equal expressions are the same object.

Comparing and hashing then take constant time, whatever the size of an expression."""

import hashlib
import threading
from functools import cached_property, lru_cache
from typing import Any
from weakref import WeakValueDictionary

_instances: "WeakValueDictionary[tuple[Any, ...], Any]" = WeakValueDictionary()
_lock = threading.RLock()


class _InterningMeta(type):
    # The cache answers most calls in C, and keeps short-lived expressions alive with their cached properties.
    @lru_cache(maxsize=1 << 15)  # noqa: B019
    def __call__(cls, *args: Any) -> Any:
        with _lock:
            return _instances.setdefault((cls, *args), super().__call__(*args))


class Interned(metaclass=_InterningMeta):
    """Base class of frozen dataclasses that are constructed from positional, hashable fields."""

    @cached_property
    def digest(self) -> str:
        """A hash of its structure, so that a shared subexpression is serialized once."""
        return hashlib.sha256(_serialize_fields(self).encode()).hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, name) for name in getattr(self, "__match_args__", ()))


def compute_digest(value: Any) -> str:
    """Return a key for `value` that is equal in every process. `value` is an expression, dataclass or tuple."""
    return hashlib.sha256(_serialize_value(value).encode()).hexdigest()


def _serialize_value(value: Any) -> str:
    if isinstance(value, Interned):
        return value.digest
    if isinstance(value, tuple):
        return f"({','.join(map(_serialize_value, value))})"
    if isinstance(value, frozenset):
        return f"({','.join(sorted(map(_serialize_value, value)))})"
    return _serialize_fields(value) if hasattr(value, "__dataclass_fields__") else repr(value)


def _serialize_fields(value: Any) -> str:
    return type(value).__name__ + _serialize_value(
        tuple(getattr(value, name) for name in value.__match_args__)
    )
