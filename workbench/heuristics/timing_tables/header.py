"""Map the columns of a timing table to roles: the sizes, the fields of a configuration, and the time."""

from collections.abc import Collection, Mapping
from typing import TypedDict

from workbench.heuristics.features import Shape
from workbench.heuristics.leaves import FIELDS, validate_choice
from workbench.heuristics.text import to_snake_case
from workbench.heuristics.timing_tables import units
from workbench.heuristics.timing_tables.csv_rows import TableRow
from workbench.support.errors import WorkbenchError
from workbench.support.formatting import format_names, format_suggestion

_ROLES = (*Shape._fields, "gemm_type", *FIELDS, "seconds")
REQUIRED_ROLES = ("m", "n", "k", "m0", "n0", "k0", "seconds")
_ALIASES = {"batch": "b", "batch_size": "b", "type": "gemm_type", "kernel": "gemm_type"}


class TableOptions(TypedDict, total=False):
    """Options for reading a table whose header is incomplete or ambiguous."""

    columns: Mapping[str, str]  # from a role to its column's name, as in {"m0": "tile rows"}
    fixed: Mapping[str, object]  # values that have no column, as in {"k0": 4}
    where: Mapping[str, object]  # read only these rows, as in {"device": "g76"}
    ignore: Collection[str]  # columns that only distinguish repeated measurements
    decimal: str
    unit: str  # of the times whose row has no unit, as in "ms"


def count_roles(cells: list[str], options: TableOptions) -> int:
    return len({_find_role(name, options) for name in cells} - {None})


def _find_role(name: str, options: TableOptions) -> str | None:
    """Return the role of the column `name`, or None if it has none."""
    normalized = to_snake_case(name)
    column_names = options.get("columns", {})
    for role, column_name in column_names.items():
        if to_snake_case(column_name) == normalized:
            return role
    role = "seconds" if units.is_time_column(name) else _ALIASES.get(normalized, normalized)
    is_skipped = normalized in map(to_snake_case, [*options.get("ignore", ()), *options.get("where", ())])
    is_alias = role != normalized
    return role if role in _ROLES and role not in column_names and not (is_skipped and is_alias) else None


def find_columns(header: TableRow, options: TableOptions) -> dict[str, int]:
    """Return the column index of each role in `header`. Raise if a required role is missing or ambiguous."""
    location, names = header
    for option in options:
        validate_choice("an option", option, TableOptions.__annotations__)
    for role in *options.get("columns", ()), *options.get("fixed", ()):
        validate_choice("a column of a timing table", role, _ROLES)
    for name in *options.get("columns", {}).values(), *options.get("where", ()):
        if to_snake_case(name) not in map(to_snake_case, names):
            raise WorkbenchError(f"{location}: There is no column {name!r}. {format_suggestion(name, names)}")
    columns: dict[str, int] = {}
    for position, name in enumerate(names):
        if (column_role := _find_role(name, options)) and columns.setdefault(
            column_role, position
        ) != position:
            raise WorkbenchError(
                f"{location}: Both {names[columns[column_role]]!r} and {name!r} could be {column_role}. "
                f"Remove one, or choose with columns={{{column_role!r}: {name!r}}}."
            )
    if missing := [
        role for role in REQUIRED_ROLES if role not in columns and role not in options.get("fixed", ())
    ]:
        available = format_names((name[:40] for name in names), 20)
        raise WorkbenchError(
            f"{location}: No column is named {format_names(missing)}; there are {available}. "
            f"Pass columns={{{missing[0]!r}: 'its name'}}, or fixed={{{missing[0]!r}: value}} if constant."
        )
    return columns
