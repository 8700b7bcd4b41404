"""Find the regions that a log prints as named fields, in any of MNN's three forms:

    size: 1, 16, 4; src: 0, 1, 1, 16; dst: 0, 1, 4, 1
    size: [1, 16, 4], origin: 0x600  src: { stride: [1, 1, 16], offset: 0 }  dst: { stride: [1, 4, 1], offset: 0 }
    size: 1, 16, 4, srcIndex: 0, srcOffset:0, dstOffset:0, srcStride: 1, 1, 16, dstStride: 1, 4, 1

Any text may appear between two fields, because a logger prefixes each line of the second form."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

FIELD_NAMES = ("size", "src offset", "src strides", "dst offset", "dst strides")
TOKEN = re.compile(r"[^\s,;|{}\[\]()`'\"]+")

# A number that is not a duration, a percentage, a date or a time. Letters are included, to be reported.
_NUMBER = r"(?![\d.]++ ?(?:[mnuμ]?s\b|%))[-+]?\d(?:(?!size)[\da-z_])*+(?:\.\d++)?+(?![-:/]\d)"
_NEXT_VIEW = r"(?:src|dst)"
_VALUES = re.compile(
    # Everything up to the next field on the line; a list that wraps; a list with commas; a list with spaces.
    rf"[^a-z\n]*+(?={_NEXT_VIEW})"
    rf"|[\s(\[{{]*+(?:{_NUMBER}(?:\s*+,\s*+{_NUMBER})++(?=\s*+[)\]}}]|[\s,;]*+{_NEXT_VIEW})"
    rf"|{_NUMBER}(?:[ \t]*+,[ \t]*+[(\[{{]?{_NUMBER})++(?: \d{{3}}$)?"
    rf"|{_NUMBER}(?:[ \t]++[(\[{{]?{_NUMBER})*+)",
    re.MULTILINE,
)
_LABEL = re.compile(
    r"(?:(?<![a-z_])(?:(?P<prefix>src|dst)[_. ]?)?(?P<member>offset|stride)s?"
    r"|(?<![a-z_])(?P<view>src|dst)"
    r"|(?<![a-z_])size|size(?=[:=][^a-z\n]*+src))[\"']?\s*+[:=]"
)
_NESTED_MEMBER = re.compile(r"[\s{(\"']*+(?:view\()?(?:offset|stride)")
# What follows the sizes in the first two forms, and distinguishes them from the size of a tensor or a buffer.
_SIZE_TERMINATOR = re.compile(r"(?:\], origin|;[ \t]*+$|;\s*+s?r?c?:?[ \t]*+$|;\s*+src)", re.MULTILINE)


@dataclass
class LogRecord:
    """The tokens of each field of one region that have been parsed so far, and their spans in the text."""

    fields: dict[str, list[str]] = field(default_factory=dict)
    spans: list[tuple[int, int]] = field(default_factory=list)
    is_region: bool = False

    @property
    def missing_fields(self) -> list[str]:
        return [name for name in FIELD_NAMES if name not in self.fields]


def find_records(text: str) -> Iterator[LogRecord]:
    """Yield each region in the lower-case `text`, even an incomplete one. Fields of other messages are skipped."""
    record = LogRecord()
    nested_view_name = None
    for label in _LABEL.finditer(text):
        if label["view"] and _NESTED_MEMBER.match(text, label.end()):
            nested_view_name = label["view"]
            record.spans.append(label.span())
            record.is_region = True
            continue
        if not (values := _VALUES.match(text, label.end())):
            continue
        tokens = TOKEN.findall(values[0])
        view_name = label["view"] or label["prefix"] or nested_view_name
        if label["view"]:
            # One number is an address or an index, unless the region has no loops.
            if len(tokens) < (1 if record.fields.get("size") == [] else 2):
                continue
            fields = {f"{view_name} offset": tokens[:1], f"{view_name} strides": tokens[1:]}
            is_region = True
        elif label["member"]:
            if view_name is None:
                continue
            is_stride = label["member"] == "stride"
            fields = {f"{view_name} {'strides' if is_stride else 'offset'}": tokens}
            is_region = is_stride and len(tokens) > 1
        else:
            fields = {"size": tokens}
            sizes_end = label.end() + len(values[0].rstrip("; \t"))
            is_region = len(tokens) > 1 and bool(_SIZE_TERMINATOR.match(text, sizes_end))
        starts_record = "size" in fields and (is_region or not record.is_region)
        if starts_record or not fields.keys().isdisjoint(record.fields):
            if record.is_region:
                yield record
            record = LogRecord()
        record.fields |= fields
        record.spans.append((label.start(), values.end()))
        record.is_region |= is_region
        if {f"{nested_view_name} offset", f"{nested_view_name} strides"} <= record.fields.keys():
            nested_view_name = None
        if not record.missing_fields:
            yield record
            record = LogRecord()
    if record.is_region:
        yield record
