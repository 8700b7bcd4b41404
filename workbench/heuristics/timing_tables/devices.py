"""Recognize what identifies a device or a data type in a timing table, so that two are never pooled."""

import re
from collections.abc import Iterable

from workbench.heuristics.text import to_snake_case

_DEVICE_WORD = (
    "target|device|dev|machine|[gcnt]pu|so_?c|chip|chipset|processor|hardware|hw|platform|host|board|phone|system"
    "|arch|architecture|isa|backend|accelerator|card|vendor|dtype|data_?type|precision|(?:n|num_?)?threads"
)
# `gpu`, `device_name` and `test_host` identify a device; `gpu_temperature` and `cpu_time` measure one.
_DEVICE_COLUMN = re.compile(rf"(?:\w+_)?(?:{_DEVICE_WORD})(?:_?(?:name|id|model|type|serial|count))?")
_DEVICE_VALUE = re.compile(
    r"g\d{2,3}(?:ae)?$|(?:f|fp|float|bf)(?:16|32|64)$|qasymm8"
    r"|.*\b(?:mali|immortalis|adreno|snapdragon|exynos|kirin|dimensity|cortex|neoverse|xeon|epyc|ryzen|radeon"
    r"|geforce|nvidia|rtx|powervr|pixel \d|galaxy|iphone|raspberry|jetson)",
    re.IGNORECASE,
)
_DEVICE_NOTE = re.compile(rf"\b({_DEVICE_WORD})\s*[:=]\s*([^,;]+)", re.IGNORECASE)


def is_device_column(name: str, values: Iterable[str]) -> bool:
    """Whether the column's `name`, or more than one of its `values`, names a device or a data type."""
    if _DEVICE_COLUMN.fullmatch(to_snake_case(name)):
        return True
    return sum(bool(_DEVICE_VALUE.match(value)) for value in set(values)) > 1


def find_device_notes(text: str) -> list[tuple[str, str]]:
    """The (key, value) pairs of a title or a comment such as `# device: g76`, in lower case."""
    return [(key, value.strip()) for key, value in _DEVICE_NOTE.findall(text.lower())]
