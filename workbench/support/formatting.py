"""Formatting of counts, lists of names and spelling suggestions for messages."""

from collections.abc import Iterable
from difflib import get_close_matches


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, in the plural unless `count` is 1: `1,024 nodes`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_names(names: Iterable[object], max_count: int = 8) -> str:
    """Format `names` as `'a', 'b', 'c'`. Those after the first `max_count` are only counted."""
    quoted = [repr(name) for name in names]
    suffix = f" and {len(quoted) - max_count} more" if len(quoted) > max_count else ""
    return (", ".join(quoted[:max_count]) or "none") + suffix


def format_suggestion(name: object, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `valid_names` to `name`, or lists them if none is close."""
    valid_names = list(valid_names)
    matches = get_close_matches(str(name), valid_names, n=1)
    return f"Did you mean {matches[0]!r}?" if matches else f"Choose from {format_names(valid_names)}."
