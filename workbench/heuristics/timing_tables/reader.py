"""Read users' timing tables. Columns are identified by name, in any order, below any title rows.

Ambiguous input raises an error. In particular, rows that differ in an unrecognized column are never merged."""

import math
from collections.abc import Collection, Iterable, Iterator
from functools import cache, partial
from itertools import islice
from typing import Any

from workbench.heuristics.features import MAX_SIZE, Shape
from workbench.heuristics.leaves import (
    CONFIGS,
    FIELDS,
    FLAGS,
    Config,
    GemmType,
    validate_choice,
    validate_config,
)
from workbench.heuristics.text import quote_excerpt, to_snake_case
from workbench.heuristics.timing_tables import devices, units
from workbench.heuristics.timing_tables.csv_rows import TableRow, read_rows
from workbench.heuristics.timing_tables.header import REQUIRED_ROLES, TableOptions, count_roles
from workbench.heuristics.timing_tables.number_formats import BOOLEANS, detect_decimal_mark, parse_number
from workbench.heuristics.timing_tables.rows import RawTable, select_rows
from workbench.support.errors import WorkbenchError
from workbench.support.formatting import format_names

Measurement = tuple[Shape, Config, float]

_MISSING_VALUES = {"", "-", "–", "—", "?", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"}
_MAX_TITLE_ROWS = 100


def parse_csv(text: str, options: TableOptions) -> Iterator[Measurement]:
    text = text.removeprefix("\ufeff").rstrip("\x1a")
    # Choose the row and the delimiter that together identify the most columns.
    header_candidates = [
        (-count_roles(cells, options), index, delimiter)
        for delimiter in ",;\t| "
        for index, (_, cells) in enumerate(
            islice(read_rows(text[:100_000], delimiter, check_quotes=False), _MAX_TITLE_ROWS)
        )
    ]
    if not header_candidates:
        raise WorkbenchError(
            f"line 1: The file is empty. It needs the columns {format_names(REQUIRED_ROLES)}."
        )
    _, index, delimiter = min(header_candidates, key=lambda candidate: candidate[:2])
    rows = list(read_rows(text, delimiter))
    titles, header, rows = rows[:index], rows[index], rows[index + 1 :]
    # NumPy writes the header as a comment, whose marker is not a column.
    if delimiter == " " and header.cells[0] == "#" and rows and len(rows[0].cells) < len(header.cells):
        header = TableRow(header.location, header.cells[1:])
    table = select_rows(titles, header, rows, options)
    return _parse_measurements(table, options, None if delimiter == ";" else ".")


def parse_frame(frame: Any, options: TableOptions) -> Iterator[Measurement]:
    if not hasattr(frame, "itertuples"):
        raise WorkbenchError(f"frame must be a pandas DataFrame, got {type(frame).__name__}.")
    if any(frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    cells = frame.astype(object).where(frame.notna(), "")
    rows = [
        TableRow(f"row {label}", [str(cell).strip() for cell in row]) for label, *row in cells.itertuples()
    ]
    header = TableRow("The DataFrame", [str(name) for name in frame.columns])
    return _parse_measurements(select_rows([], header, rows, options), options, ".")


def _find_default_unit(table: RawTable, options: TableOptions, has_row_units: bool) -> float | None:
    """The seconds per unit of a time whose row has no unit, or None if that is unknown."""
    if "unit" in options:
        return units.parse_unit(str(options["unit"]))
    if (index := table.columns.get("seconds")) is None:
        return 1.0
    name = table.header.cells[index]
    try:
        unit = units.find_name_unit(name)
    except WorkbenchError as error:
        raise WorkbenchError(f"{table.header.location}: {error}") from None
    for location, cells in table.notes:
        cell = to_snake_case("".join(cells[index : index + 1]))
        if cell in units.UNITS:
            note, unit = cell, unit or units.UNITS[cell]
        elif unit or has_row_units:
            continue
        else:
            # Prose may be about something else, so it never sets the unit.
            note = units.find_unit_note(" ".join(cells)) or ""
        if note and units.parse_unit(note) != unit:
            raise WorkbenchError(
                f"{location}: This line gives the unit {note!r}, but the column {name!r} does not. "
                f"Pass unit={note!r} if all times are in it."
            )
    return unit or (None if has_row_units else 1.0)


def _resolve_unit(row_units: Iterable[str], default: float | None, overrides_default: bool) -> float:
    """The seconds per unit of one time, from the units in its row or else `default`."""
    texts = list(filter(None, row_units))
    scales = set(map(units.parse_unit, texts))
    if default is not None and not (scales and overrides_default):
        scales.add(default)
    if not scales:
        raise WorkbenchError(
            "The time has no unit, but other rows have one. Add it, or pass it as in unit='ms'."
        )
    if len(scales) > 1:
        raise WorkbenchError(
            f"The unit {format_names(texts)} conflicts with another in this row or in the header. Remove one."
        )
    return scales.pop()


def _check_device_notes(notes: list[TableRow], ignored: Collection[str]) -> None:
    """Raise if titles or comments name two devices, as those of concatenated files do."""
    first_notes: dict[str, tuple[str, str]] = {}
    for location, cells in notes:
        for key, value in devices.find_device_notes(" ".join(cells)):
            first_location, first_value = first_notes.setdefault(key, (location, value))
            if first_location != location and first_value != value and key not in ignored:
                raise WorkbenchError(
                    f"{first_location} and {location} differ in {key!r}: {quote_excerpt(first_value)} and "
                    f"{quote_excerpt(value)}. Read each table from its own file, or pass ignore=[{key!r}] to pool them."
                )


def _parse_measurements(
    table: RawTable, options: TableOptions, default_mark: str | None
) -> Iterator[Measurement]:
    (_, names), columns, rows, notes = table
    ignored = set(map(to_snake_case, options.get("ignore", ())))
    fixed = {role: str(value) for role, value in options.get("fixed", {}).items()}
    time_index = columns.get("seconds")
    times = [
        units.split_quantity(fixed["seconds"] if time_index is None else cells[time_index])
        for _, cells in rows
    ]
    numeric_indices = [position for role, position in columns.items() if role not in ("gemm_type", "seconds")]
    numerals = (
        (location, text)
        for (location, cells), (time, _) in zip(rows, times)
        for text in (*(cells[index] for index in numeric_indices), time)
        if not text.isdigit()
    )
    decimal_mark = validate_choice(
        "a decimal mark", options.get("decimal") or detect_decimal_mark(numerals, default_mark), (".", ",")
    )
    extra_indices = [index for index in range(len(names)) if index not in columns.values()]
    unit_indices = [index for index in extra_indices if units.is_unit_column(names[index])]
    if "unit" in options:
        unit_indices = [index for index in unit_indices if to_snake_case(names[index]) not in ignored]
    extra_indices = [
        index
        for index in extra_indices
        if index not in unit_indices and to_snake_case(names[index]) not in ignored
    ]
    has_row_units = bool(unit_indices) or any(suffix for _, suffix in times)
    default_unit = _find_default_unit(table, options, has_row_units)
    resolve_unit = cache(partial(_resolve_unit, default=default_unit, overrides_default="unit" in options))
    device_indices = [
        index
        for index in extra_indices
        if devices.is_device_column(names[index], (row.cells[index] for row in rows))
    ]
    # An unnamed column is a saved index.
    label_indices = [index for index in extra_indices if to_snake_case(names[index]) not in ("", "unnamed_0")]
    _check_device_notes(notes, ignored)
    parse_shape, parse_config = (
        cache(partial(_parse_shape, decimal_mark)),
        cache(partial(_parse_config, decimal_mark)),
    )
    first_rows: dict[tuple[Shape, Config], TableRow] = {}
    for row, (time, suffix) in zip(rows, times):
        location, cells = row
        values = fixed | {role: cells[position] for role, position in columns.items()}
        try:
            shape = parse_shape(*(values.get(name, "1") for name in Shape._fields))
            if time.lower() in _MISSING_VALUES:
                continue
            config = parse_config(values.get("gemm_type"), *(values.get(name) for name in FIELDS))
            seconds = _parse_time(time, decimal_mark) * resolve_unit(
                (suffix, *(cells[index] for index in unit_indices))
            )
        except WorkbenchError as error:
            raise WorkbenchError(f"{location}: {error}") from None
        _check_equal_cells(names, device_indices, rows[0], row, "differ")
        _check_equal_cells(
            names,
            label_indices,
            first_rows.setdefault((shape, config), row),
            row,
            "time the same case but differ",
        )
        yield shape, config, seconds


def _check_equal_cells(
    names: list[str], positions: list[int], first: TableRow, second: TableRow, problem: str
) -> None:
    for position in positions:
        name, first_value, second_value = names[position], first.cells[position], second.cells[position]
        if first_value.lower() != second_value.lower():
            first_text, second_text = quote_excerpt(first_value), quote_excerpt(second_value)
            raise WorkbenchError(
                f"{first.location} and {second.location} {problem} in {name!r}: {first_text} and {second_text}. "
                f"Pass where={{{name!r}: {first_text}}} to read one kind, ignore=[{name!r}] to pool them, "
                "or columns= if it is a field of the configuration."
            )


def _parse_time(text: str, decimal_mark: str) -> float:
    try:
        if not 0 < (seconds := parse_number(text, decimal_mark)) < math.inf:
            raise WorkbenchError(f"{quote_excerpt(text)} is not above 0 and finite.")
    except WorkbenchError as error:
        raise WorkbenchError(f"The time {error} Leave the cell empty if it was not measured.") from None
    return seconds


def _parse_integer(name: str, text: str, decimal_mark: str, min_value: int) -> int:
    if name in FLAGS and text.lower() in BOOLEANS:
        return BOOLEANS[text.lower()]
    try:
        value = parse_number(text, decimal_mark)
    except WorkbenchError:
        value = math.nan
    if not min_value <= value <= MAX_SIZE or not value.is_integer():
        raise WorkbenchError(
            f"{name} must be an integer from {min_value} to {MAX_SIZE:,}, got {quote_excerpt(text)}. "
            "Fix the cell, or remove the row if it is a note or a total."
        )
    return int(value)


def _parse_shape(decimal_mark: str, *sizes: str) -> Shape:
    return Shape(*(_parse_integer(name, text, decimal_mark, 1) for name, text in zip(Shape._fields, sizes)))


def _parse_config(decimal_mark: str, gemm_type: str | None, *cells: str | None) -> Config:
    """Parse `cells`, with defaults for absent fields. Without `gemm_type`, use the simplest type that fits."""
    texts = {name: text for name, text in zip(FIELDS, cells) if text is not None}
    present = {
        name: text
        for name, text in texts.items()
        if text.lower() not in _MISSING_VALUES or name in REQUIRED_ROLES
    }
    if gemm_type is None:
        kind = next(kind for kind, config in CONFIGS.items() if set(present) <= set(config._fields))
    else:
        word = to_snake_case(gemm_type).replace("_", "-").removeprefix("gemm-config-")
        kind = GemmType(validate_choice("a GEMM type", word[:40], list(GemmType))).config_kind
    field_names = [name for name in present if name in CONFIGS[kind]._fields]
    return validate_config(
        kind, {name: _parse_integer(name, present[name], decimal_mark, 0) for name in field_names}
    )
