"""Split CSV text into rows, and reject an unclosed quote, which would merge the later rows into one cell."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from workbench.heuristics.text import quote_excerpt
from workbench.support.errors import WorkbenchError

# A measurement has at least three sizes and a time; the other columns may be fixed.
MIN_NUMBERS = 4
_NUMBER = re.compile(r"[-+]?\d[\d.,\s'’]*+(?:[eE][-+]?\d++)?")
# Appended as a last line. It ends up inside a cell if and only if that cell's quote is never closed.
_SENTINEL = "\0"


class TableRow(NamedTuple):
    """`location` is such as `line 7`, the line on which the row starts."""

    location: str
    cells: list[str]


def count_numbers(cells: Iterable[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)


def read_rows(text: str, delimiter: str, check_quotes: bool = True) -> Iterator[TableRow]:
    """The rows of `text` that are not blank, with their cells stripped."""
    reader = csv.reader(
        io.StringIO(f"{text}\n{_SENTINEL}", newline=""), delimiter=delimiter, skipinitialspace=True
    )
    line = 1
    try:
        for cells in reader:
            if cells == [_SENTINEL]:
                return
            if check_quotes and reader.line_num > line:
                _check_quotes(cells, delimiter, line)
            cells = [cell.strip() for cell in cells]
            if any(cells):
                yield TableRow(f"line {line}", cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise WorkbenchError(f"line {line}: {error}. Look for an unclosed quote.") from None


def _check_quotes(cells: list[str], delimiter: str, line: int) -> None:
    """Raise if a cell of the row that starts on `line` runs to the end of the file or contains a row."""
    for cell in cells:
        first_line, *later_lines = re.split(r"\r\n?|\n", cell)
        rows = ([value.strip(' "') for value in text.split(delimiter)] for text in (first_line, *later_lines))
        if later_lines and (cell.endswith(_SENTINEL) or sum(map(count_numbers, rows)) >= MIN_NUMBERS):
            raise WorkbenchError(
                f"line {line}: The quote before {quote_excerpt(first_line)} is not closed on this line, "
                'so later rows would become part of its cell. Close it, or write "" for a quote in a cell.'
            )
        line += len(later_lines)
