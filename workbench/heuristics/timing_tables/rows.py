"""Select the rows of a timing table that are measurements. A possible measurement is never skipped silently."""

import re
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import NamedTuple

from workbench.heuristics.leaves import FIELDS
from workbench.heuristics.text import quote_excerpt, to_snake_case
from workbench.heuristics.timing_tables import devices, units
from workbench.heuristics.timing_tables.csv_rows import MIN_NUMBERS, TableRow, count_numbers
from workbench.heuristics.timing_tables.header import TableOptions, count_roles, find_columns
from workbench.heuristics.timing_tables.number_formats import BOOLEANS, parse_number
from workbench.support.errors import WorkbenchError
from workbench.support.formatting import format_names, format_suggestion

# The rule under the header of a Markdown or SQL table, or a Markdown code fence.
_TABLE_RULE = re.compile(r"[:+|\s]*+[-=]{2}[-=:+|\s]*+|```\w*")
# Not NFKC, which would also turn 10² into 102.
_FULLWIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
_TOTAL_LABEL = re.compile(r"(?:grand )?totals?:?|sum:?", re.IGNORECASE)
_SPREADSHEET_ERROR = re.compile(r"#(?:#+|N/A|[A-Z/0]+[!?])")


class RawTable(NamedTuple):
    """The rows to read, each as wide as the header, and the titles and comments around them."""

    header: TableRow
    columns: dict[str, int]
    rows: list[TableRow]
    notes: list[TableRow]


def select_rows(
    titles: list[TableRow], header: TableRow, rows: list[TableRow], options: TableOptions
) -> RawTable:
    """Separate measurements from titles, comments and repeated headers, and apply `where`."""
    columns = find_columns(header, options)
    for location, cells in titles:
        if count_numbers(cells) >= len(columns) and not cells[0].startswith("#"):
            raise WorkbenchError(
                f"{location}: The row {quote_excerpt(', '.join(cells))} is above the header on {header.location}. "
                "Move it under the header, or read each table from its own file."
            )
    table = RawTable(header, columns, [], titles.copy())
    for row in rows:
        if not any(row.cells):
            continue
        if _is_repeated_header(row, header, options):
            continue
        if _is_note(row, columns):
            table.notes.append(row)
        elif any(row.cells[len(header.cells) :]):
            raise WorkbenchError(
                f"{row.location}: There are more cells than the header's {len(header.cells)}. "
                "Quote numbers that have decimal commas."
            )
        else:
            table.rows.append(row)
    _check_total_row(table)
    _check_short_rows(table)
    for row in table.rows:
        row.cells.extend([""] * (len(header.cells) - len(row.cells)))
        for index in columns.values():
            if not row.cells[index].isascii():
                row.cells[index] = row.cells[index].translate(_FULLWIDTH_TO_ASCII)
    for name, value in options.get("where", {}).items():
        table = table._replace(rows=_filter_rows(table, name, value))
    return table


def _is_repeated_header(row: TableRow, header: TableRow, options: TableOptions) -> bool:
    """Whether `row` is the header again, as in concatenated files. Raise if it is a different header."""
    if any(map(str.isdigit, row.cells)):
        return False
    names, expected = (list(filter(None, map(to_snake_case, cells))) for _, cells in (row, header))
    if names != expected and count_roles(row.cells, options) >= MIN_NUMBERS:
        raise WorkbenchError(
            f"{row.location}: This header differs from that on {header.location}: {format_names(row.cells, 20)}. "
            "Read each table from its own file, and join them with Timings.from_rows."
        )
    return names == expected


def _is_note(row: TableRow, columns: Mapping[str, int]) -> bool:
    """Whether `row` is a comment, a horizontal rule, or a row of units."""
    first = row.cells[0]
    if not first.startswith("#"):
        if any(map(str.isdigit, row.cells)):
            return False
        time_index = columns.get("seconds", len(row.cells))
        has_unit = to_snake_case("".join(row.cells[time_index : time_index + 1])) in units.UNITS
        return (has_unit and not count_numbers(row.cells)) or bool(_TABLE_RULE.fullmatch("".join(row.cells)))
    # In a column that is read, `#` comments the row out. In any other it is part of a label, as in `#2`.
    is_label = 0 not in columns.values() or _SPREADSHEET_ERROR.fullmatch(first)
    values = [row.cells[index] for index in columns.values() if index < len(row.cells)]
    if not is_label or 2 * count_numbers(values) < len(columns):
        return True
    if first.startswith("# "):
        raise WorkbenchError(
            f"{row.location}: {quote_excerpt(first)} may be a label or may comment the row out. "
            "Remove the '#' or the row."
        )
    return False


def _check_total_row(table: RawTable) -> None:
    """Raise if the last row is labeled as a total. Its sums could be mistaken for a shape and a configuration."""
    if (
        table.rows
        and _TOTAL_LABEL.fullmatch(label := table.rows[-1].cells[0])
        and all(cells[0] != label for _, cells in table.rows[:-1])
    ):
        raise WorkbenchError(f"{table.rows[-1].location}: The row {label!r} is not a measurement. Remove it.")


def _check_short_rows(table: RawTable) -> None:
    """Raise if a row that ends before its time has lost a cell, so that the time is in another column."""
    time_index = table.columns.get("seconds", -1)
    short_rows = [row for row in table.rows if len(row.cells) <= time_index]
    indices = [index for role, index in table.columns.items() if role in FIELDS and index < time_index]

    def get_fields(cells: list[str]) -> tuple[str, ...]:
        return tuple(cells[index] if index < len(cells) else "" for index in indices)

    timed = {get_fields(cells) for _, cells in table.rows if short_rows and len(cells) > time_index}
    for location, cells in short_rows:
        if get_fields(cells) not in timed:
            raise WorkbenchError(
                f"{location}: The row {quote_excerpt(', '.join(cells))} has {len(cells)} of the header's "
                f"{len(table.header.cells)} cells. Complete it, or remove it if it is a note or a total."
            )


def _filter_rows(table: RawTable, name: str, expected: object) -> list[TableRow]:
    """The rows whose cell in the column `name` equals `expected`."""
    names = table.header.cells
    index = names.index(name) if name in names else list(map(to_snake_case, names)).index(to_snake_case(name))
    values = list(dict.fromkeys(cells[index] for _, cells in table.rows))
    matches = {value for value in values if _matches_value(value, expected)}
    if not matches:
        raise WorkbenchError(
            f"No row has {expected!r} in the column {name!r}. {format_suggestion(expected, values)}"
        )
    if "" in values and "" not in matches and devices.is_device_column(name, values):
        # Spreadsheets save a merged cell's value in its first row only.
        for location, cells in table.rows:
            if not cells[index] and count_numbers(cells) >= MIN_NUMBERS:
                raise WorkbenchError(f"{location}: The cell of {name!r} is empty. Fill it in on every row.")
    return [row for row in table.rows if row.cells[index] in matches]


def _matches_value(cell: str, expected: object) -> bool:
    """Whether `cell` equals `expected`: as complete text, ignoring case and spacing, or as a number by value."""
    if cell.casefold().split() == str(expected).casefold().split():
        return True
    if isinstance(expected, bool) and cell.lower() in BOOLEANS:
        return BOOLEANS[cell.lower()] == expected
    with suppress(WorkbenchError):
        return isinstance(expected, Real) and parse_number(cell, ".") == float(expected)
    return False
