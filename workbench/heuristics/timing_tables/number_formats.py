"""Parse numbers as spreadsheets write them, with a decimal point or comma and optional thousands separators.

`1,234` is ambiguous, so the table's other numbers determine the decimal mark, or else the user must pass it."""

import re
from collections.abc import Iterable

from workbench.heuristics.text import quote_excerpt
from workbench.support.errors import WorkbenchError

BOOLEANS = {"true": 1, "yes": 1, "y": 1, "t": 1, "false": 0, "no": 0, "n": 0, "f": 0}
_AMBIGUOUS_NUMBER = re.compile(r"\+?[1-9][0-9]{0,2}[.,][0-9]{3}")
_NUMBER = {
    mark: re.compile(
        rf"[-+]?([0-9]*|[1-9][0-9]{{0,2}}([{other}\s'’_][0-9]{{2,3}})*[{other}\s'’_][0-9]{{3}})"
        rf"([{mark}][0-9]*)?([eE][-+]?[0-9]+)?"
    )
    for mark, other in (".,", ",.")
}


def detect_decimal_mark(cells: Iterable[tuple[str, str]], default_mark: str | None) -> str:
    """Return the decimal mark of the (location, text) `cells`.

    If no cell determines it, an ambiguous number raises an error unless it contains `default_mark`."""
    ambiguous_cell = None
    for location, text in cells:
        if _AMBIGUOUS_NUMBER.fullmatch(text):
            if ambiguous_cell is None and not (default_mark and default_mark in text):
                ambiguous_cell = location, text
        elif len(marks := [mark for mark in ".," if _NUMBER[mark].fullmatch(text)]) == 1:
            return marks[0]
    if ambiguous_cell:
        raise WorkbenchError(
            f"{ambiguous_cell[0]}: {quote_excerpt(ambiguous_cell[1])} may have decimals or thousands. "
            "Pass decimal=',' or decimal='.'."
        )
    return "."


def parse_number(text: str, mark: str) -> float:
    if not _NUMBER[mark].fullmatch(text) or not re.match(r"[^eE]*[0-9]", text):
        raise WorkbenchError(f"{quote_excerpt(text)} is not a number with {mark!r} as its decimal mark.")
    return float(re.sub(rf"[^-+0-9eE{mark}]", "", text).replace(",", "."))
