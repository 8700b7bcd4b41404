"""Remove C and shell comments from pasted text, but not log text that only contains a comment marker.

`models/*.mnn`, `build//Raster.cpp` and `Concat#raster` start no comment."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence

_MARKER = re.compile(r"(?<![^\s\d,;={}\[\]()])(?:/\*(?![./])|//|#)")
_BLOCK_END = re.compile(r"\*/(?![a-z_.*])")
# At the start of a line: a label such as `#3` or `#raster`, or a path such as `//host/file.cpp`.
_LOG_PREFIX = re.compile(
    r"#(?!size|src|dst|\d++[ \t]*+,|\d++(?:[ \t]++-?\d++){10}[ \t]*+$)\w|//[\w.-]++/", re.M
)
# The start of a src or dst field, or a row of 11 integers.
_REGION_DATA = re.compile(
    r"(?:src|dst)[\w.]{0,8}+\"?[ \t]*+[:=][^\w\n]{0,9}+(?:(?:offset|stride)s?\"?[ \t]*+[:=]|\d++[, \t]++[(\[{]?-?\d)"
    r"|(?<![\w.])\d++(?:[ul]*+[-,; \t{}]++\d++){10}"
)
_SIZE_FIELD = re.compile(r"size\W{1,9}\d++[, \t]++\d")
_FIRST_CHARACTER = re.compile(r"^[ \t]*+", re.M)
# A marker that directly follows a brace or a line of integers is in C source.
_SOURCE_PUNCTUATION = re.compile(r"(?:\{|\}[,;]?|^[-\d,{ \t]*\d,)[ \t]*+(?=[/#])", re.M)


def blank_spans(text: str, spans: Iterable[tuple[int, int]]) -> str:
    """Replace the sorted, disjoint `spans` of `text` with spaces. Newlines and offsets are preserved."""
    chunks: list[str] = []
    offset = 0
    for start, end in spans:
        chunks += text[offset:start], re.sub(r"[^\n]", " ", text[start:end])
        offset = end
    return "".join(chunks) + text[offset:]


def blank_comments(text: str) -> str:
    """Replace the comments in `text` with spaces. `text` must be lower case, with `\\n` line endings."""
    newlines = [-1, *(match.start() for match in re.finditer("\n", text)), len(text)]
    line_starts = {match.end() for match in _FIRST_CHARACTER.finditer(text)}
    source_markers = {match.end() for match in _SOURCE_PUNCTUATION.finditer(text)}
    block_ends = [match.end() for match in _BLOCK_END.finditer(text)]
    data_offsets = [match.start() for match in _REGION_DATA.finditer(text)]
    region_offsets = sorted(data_offsets + [match.start() for match in _SIZE_FIELD.finditer(text)])
    spans = [(0, 0)]
    for marker in _MARKER.finditer(text):
        if (start := marker.start()) < spans[-1][1]:
            continue
        line_index = bisect_left(newlines, start)
        line_start, line_end = newlines[line_index - 1] + 1, newlines[line_index]
        end = line_end
        if marker[0] == "/*":
            if (end_index := bisect_left(block_ends, start + 4)) == len(block_ends):
                continue
            end = block_ends[end_index]
        if start in line_starts:
            is_comment = not _LOG_PREFIX.match(text, start)
        else:
            # After other text, a marker hides a region only if that text is a region or C source.
            is_comment = (
                start in source_markers
                or (marker[0] == "/*" and end <= line_end)
                or _contains_offset(data_offsets, line_start, start)
                or not _contains_offset(region_offsets, start, end)
            )
        if is_comment:
            spans.append((start, end))
    return blank_spans(text, spans)


def _contains_offset(offsets: Sequence[int], start: int, end: int) -> bool:
    return bisect_left(offsets, start) < bisect_left(offsets, end)
