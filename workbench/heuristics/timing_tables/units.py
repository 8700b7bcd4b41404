"""Units of time in a timing table: in a column's name, in a separate column, or after each number."""

import re
import unicodedata

from workbench.heuristics.text import quote_excerpt, to_snake_case
from workbench.support.errors import WorkbenchError

_SCALES = {"": 1.0, "m": 1e-3, "milli": 1e-3, "u": 1e-6, "μ": 1e-6, "micro": 1e-6, "n": 1e-9, "nano": 1e-9}
# Seconds per unit.
UNITS = {
    prefix + name: scale
    for prefix, scale in _SCALES.items()
    for name in ("s", "sec", "secs", "second", "seconds")
}
_SPLIT_PREFIX = re.compile(rf"(?<![^_])({'|'.join(filter(None, _SCALES))})_(s|secs?|seconds?)(?![^_])")
_JOINED_UNIT = re.compile(r"(time|latency|duration|elapsed)([mμun]s(?:ecs?)?)(?![^_])")
# Words that make a column's values rates, counts, or times in a unit that is not in `UNITS`.
_OTHER_UNIT = re.compile(
    r"cycles?|ticks?|clocks?|\w?fl?ops?|[kmgt]ops|[fiq]ps|\w?hz|throughput|speedup|minutes?|mins|hours?|hrs?"
    r"|\w*(?:sec|sek|μ|milli|micro|nano|pico)\w*|ps"
)
# A rate (`runs_per_s`, `ops/ms`), a multiple (`x1000`, `(10 ms)`, `per 100 runs`), or `(min)`.
_SCALED = re.compile(
    rf"(?:/|per[\W_]*)(?:{'|'.join(UNITS)})\b|[(\[]\W*(?:x?\d[\d\W]*+(?![a-z]{{2}}\b(?<!s))|(?:min|h)\W*$)"
    r"|(?<![a-z])(?:x|per)[\W_]*\d|×"
)
_QUANTITY = re.compile(r"(.*[\d.,])\s*([^\W\d_]+)\.?")
_UNIT_NOTE = re.compile(
    r"(?:\bin\s+|\bunits?\W+|[(\[])((?:m|u|μ|n)s(?:ecs?)?)\b|\b((?:milli|micro|nano)seconds)\b", re.I
)
TIME_WORDS = ("time", "latency", "duration", "runtime", "elapsed")


def split_name(name: str) -> list[str]:
    """The words of a column's name, with each unit as one word: `Time (micro seconds)` has two."""
    words = _JOINED_UNIT.sub(r"\1_\2", _SPLIT_PREFIX.sub(r"\1\2", to_snake_case(name)))
    return words.split("_")


def is_time_column(name: str) -> bool:
    """Whether `name` is a word for time, a unit, or both."""
    words = [word for word in split_name(name) if word != "in"]
    other_words = [word for word in words if word not in UNITS]
    return bool(words) and len(other_words) <= 1 and set(other_words) <= set(TIME_WORDS)


def is_unit_column(name: str) -> bool:
    *qualifiers, last = split_name(name)
    return last in ("unit", "units", "uom") and set(qualifiers) <= set(TIME_WORDS)


def find_name_unit(name: str) -> float | None:
    """The seconds per unit that the column name `name` states, or None if it states none."""
    words = split_name(name)
    scales = {scale for word in words if (scale := UNITS.get(word))}
    has_other_unit = any(_OTHER_UNIT.fullmatch(word) for word in words if not UNITS.get(word))
    # `time/ms` is a quantity over its unit, and not a rate.
    is_scaled = _SCALED.search(re.sub(rf"({'|'.join(TIME_WORDS)}|\bt)\s*/", " ", name.casefold()))
    if len(scales) > 1 or has_other_unit or is_scaled:
        raise WorkbenchError(
            f"The column {quote_excerpt(name)} is not clearly a time in s, ms, us or ns. "
            "Convert its values, or pass its unit, as in unit='ms'."
        )
    return scales.pop() if scales else None


def parse_unit(text: str) -> float:
    """The seconds per unit of `text`, such as `ms`, `(µs)` or `usec`."""
    if (scale := UNITS.get(to_snake_case(unicodedata.normalize("NFKC", text)).replace("_", ""))) is None:
        raise WorkbenchError(f"{quote_excerpt(text)} is not a unit of time. Write s, ms, us or ns.")
    return scale


def split_quantity(text: str) -> tuple[str, str]:
    """The number and the unit of a cell such as `1.5 ms`. The unit is empty if there is none."""
    match = _QUANTITY.fullmatch(text) if not text[-1:].isdigit() and len(text) < 100 else None
    return (match[1], match[2]) if match else (text, "")


def find_unit_note(text: str) -> str | None:
    """The unit that a title or a comment such as `All times in ms` states, unless it is seconds."""
    match = _UNIT_NOTE.search(text)
    return match and (match[1] or match[2])
