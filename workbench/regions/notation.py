"""Parse and format MNN's two notations for a region, which order their numbers differently.

A log line is `size: sizes; src: offset, strides; dst: offset, strides`; `log_fields` lists its variants.
A C initializer row is 11 integers: src offset, 3 strides, dst offset, 3 strides, 3 sizes.
"""

import operator
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

from workbench.regions.comments import blank_comments, blank_spans
from workbench.regions.log_fields import FIELD_NAMES, TOKEN, LogRecord, find_records
from workbench.support.errors import WorkbenchError

ViewFields = tuple[int, Sequence[int]]
RegionFields = tuple[Sequence[int], ViewFields, ViewFields]

INTEGER_LIMIT = 2**63
MAX_CHARACTERS = 1_000_000
ROW_ORDER = "src offset, 3 src strides, dst offset, 3 dst strides, 3 sizes"
EXAMPLE_LOG_LINE = "size: 1, 16, 4; src: 0, 1, 1, 16; dst: 0, 1, 4, 1"

# Among named fields, a list of integers of about a row's length is a row, perhaps malformed. Others are data.
_ROW_LENGTHS = range(9, 14)
_ANSI_ESCAPE = re.compile(r"\x1b\[[\d;?]*+[A-Za-z]")
_NUMBER = re.compile(r"[-+]?\d\w*+(?:\.\d++)?+")
_BRACKETED_ROW = re.compile(r"[{\[(]((?:[^{}\[\](),]*+,){4,}+[^{}\[\](),]*+)[}\])]")
_LINE = re.compile(r"[^\n]+")
_INTEGER = re.compile(r"([-+]?\d{1,30})[ul]*")


def validate_integers(values: Iterable[int], subject: str) -> tuple[int, ...]:
    """Return `values` as Python integers, which cannot overflow. An error message starts with `subject`."""
    try:
        integers = tuple(map(operator.index, values))
    except TypeError as error:
        raise WorkbenchError(f"{subject} must be integers: {error}.") from None
    if any(abs(value) >= INTEGER_LIMIT for value in integers):
        raise WorkbenchError(f"{subject} must fit in 64 bits. Check for a missing comma.")
    return integers


def parse_mnn_row(numbers: Iterable[int]) -> RegionFields:
    """Return size, src and dst from MNN's 11 integers."""
    if isinstance(numbers, str):
        raise WorkbenchError("Region.from_mnn takes 11 integers. Parse text with Region.parse.")
    row = validate_integers(numbers, "The numbers of an MNN region")
    if len(row) != 11:
        raise WorkbenchError(f"An MNN region is 11 integers ({ROW_ORDER}), but this has {len(row)}.")
    return row[8:], (row[0], row[1:4]), (row[4], row[5:8])


def format_log_line(size: Sequence[int], src: ViewFields, dst: ViewFields) -> str:
    """Format a region of any rank as MNN logs it."""
    fields = {"size": size, "src": (src[0], *src[1]), "dst": (dst[0], *dst[1])}
    return "; ".join(f"{name}: {', '.join(map(str, numbers))}" for name, numbers in fields.items())


def parse_regions[T](text: str, make_region: Callable[[Sequence[int], ViewFields, ViewFields], T]) -> list[T]:
    """Return `make_region(size, src, dst)` for each region in `text`, in order. An error states the line number."""
    if not isinstance(text, str):
        raise WorkbenchError(f"Expected text, got a {type(text).__name__}. For numbers, use Region.from_mnn.")
    if len(text) > MAX_CHARACTERS:
        raise WorkbenchError(f"The text is over {MAX_CHARACTERS:,} characters. Paste only the regions.")
    text = unicodedata.normalize("NFKC", _ANSI_ESCAPE.sub("", text)).lower().replace("−", "-")
    text = blank_comments("\n".join(re.sub("[\ufeff\u200b\x1a]", "", text).splitlines()))
    regions = []
    for offset, tokens in sorted(_find_candidates(text), key=operator.itemgetter(0)):
        try:
            fields = (
                _parse_record(tokens)
                if isinstance(tokens, LogRecord)
                else parse_mnn_row(list(map(_parse_integer, tokens)))
            )
            regions.append(make_region(*fields))
        except WorkbenchError as error:
            line_number = text.count("\n", 0, offset) + 1
            raise WorkbenchError(f"Line {line_number}: {error}") from None
    if not regions:
        raise WorkbenchError(f"Found no region. Write `{EXAMPLE_LOG_LINE}`, or 11 integers: {ROW_ORDER}.")
    return regions


def _find_candidates(text: str) -> Iterator[tuple[int, LogRecord | list[str]]]:
    """Yield the offset of each region, complete or malformed, with its named fields or the tokens of its row."""
    records = list(find_records(text))
    yield from ((record.spans[0][0], record) for record in records)
    for offset, tokens in _find_rows(
        blank_spans(text, (span for record in records for span in record.spans))
    ):
        if not records or len(tokens) in _ROW_LENGTHS or len(tokens) % 11 == 0:
            yield offset, tokens


def _find_rows(text: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the offset and the tokens of each list in `text` that is mostly integers."""
    spans = []
    for match in _BRACKETED_ROW.finditer(text):
        tokens = TOKEN.findall(match[1])
        # Two log messages may open and close a bracket around a row.
        encloses_text = "\n" in match[1] and match[0][0] != "{" and not all(map(_NUMBER.fullmatch, tokens))
        if _is_mostly_integers(tokens) and not encloses_text:
            yield match.start(), tokens
            spans.append(match.span())
    for line in _LINE.finditer(blank_spans(text, spans)):
        tokens = TOKEN.findall(line[0])
        for is_numeric, group in groupby(tokens, lambda token: bool(_NUMBER.fullmatch(token))):
            # A few numbers among other tokens belong to a log prefix or a declaration.
            if is_numeric and len(run := list(group)) >= min(5, len(tokens)) and _is_mostly_integers(run):
                yield line.start(), run


def _is_mostly_integers(tokens: Sequence[str]) -> bool:
    integer_count = sum(bool(_INTEGER.fullmatch(token)) for token in tokens)
    return integer_count >= min(5, len(tokens) // 2 + 1)


def _parse_record(record: LogRecord) -> RegionFields:
    try:
        if record.missing_fields:
            raise WorkbenchError(f"This record lacks {', '.join(record.missing_fields)}.")
        size, *views = (list(map(_parse_integer, record.fields[name])) for name in FIELD_NAMES)
        src_offset, src_strides, dst_offset, dst_strides = views
        if len(src_offset) != 1 or len(dst_offset) != 1:
            raise WorkbenchError(f"Each offset must be one integer, got {src_offset} and {dst_offset}.")
    except WorkbenchError as error:
        raise WorkbenchError(
            f"A log line has integers for size, src and dst: `{EXAMPLE_LOG_LINE}`. {error}"
        ) from None
    return size, (src_offset[0], src_strides), (dst_offset[0], dst_strides)


def _parse_integer(token: str) -> int:
    if not (match := _INTEGER.fullmatch(token)):
        raise WorkbenchError(f"{token[:40]!r} is not an integer. Write each number in decimal digits.")
    return int(match[1])
