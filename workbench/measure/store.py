"""The tuning store: an append-only file with one line of JSON for each shape timed.

Every line has a version and conditions, so a truncated or corrupt line does not affect the others."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from workbench.heuristics import Config, GemmType, Shape, Timings
from workbench.heuristics.leaves import validate_config, validate_integer
from workbench.heuristics.text import FilePath
from workbench.measure.conditions import Conditions
from workbench.support.errors import WorkbenchError

VERSION = 1
_VERSION_KEY = "workbench_timings"
_LINE_PREFIX = f'{{"{_VERSION_KEY}":'.encode()
_LOCK_TIMEOUT = 30  # seconds to wait for another writer


class TuningRecord(NamedTuple):
    """The seconds per call of several configurations on one shape, measured in interleaved rounds."""

    conditions: Conditions
    shape: Shape
    seconds: dict[Config, float]


class Store:
    def __init__(self, path: FilePath) -> None:
        if not isinstance(path, str | os.PathLike):
            raise WorkbenchError(f"store must be the path of a file, got {path!r}.")
        self.path = Path(path).expanduser().resolve()

    def read_records(self) -> Iterator[TuningRecord]:
        """Yield the record of every line that is complete, valid and of a supported version."""
        if not self.path.exists():
            return
        if not self.path.is_file():
            raise WorkbenchError(
                f"The store {str(self.path)!r} is a directory or a device. Pass a file's path."
            )
        has_store_line, has_foreign_line = False, False
        try:
            with self.path.open("rb") as file:
                for line in filter(None, map(bytes.strip, file)):
                    has_store_line |= _LINE_PREFIX in line
                    has_foreign_line |= not _LINE_PREFIX.startswith(line)
                    if record := _parse_record(line):
                        yield record
        except OSError as error:
            raise WorkbenchError(f"Cannot read the store {str(self.path)!r}: {error.strerror}.") from error
        if has_foreign_line and not has_store_line:
            raise WorkbenchError(f"{str(self.path)!r} is not a store of timings. Pass another path.")

    def timings(self) -> dict[Conditions, Timings]:
        """Return one table for each set of conditions in the store."""
        rows: dict[Conditions, list[tuple[Shape, Config, float]]] = defaultdict(list)
        for conditions, shape, seconds in self.read_records():
            rows[conditions] += [(shape, config, time) for config, time in seconds.items()]
        return {conditions: Timings.from_rows(measurements) for conditions, measurements in rows.items()}

    def append_record(self, record: TuningRecord) -> None:
        """Append `record` as one line, and return after it is flushed to disk."""
        from filelock import FileLock

        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            # Appending is not atomic on Windows or over a network, hence the lock.
            with FileLock(f"{self.path}.lock", _LOCK_TIMEOUT), self.path.open("a+b") as file:
                file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
                is_truncated = file.read(1) not in (b"", b"\n")
                file.write(b"\n" * is_truncated + _serialize_record(record))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise WorkbenchError(
                f"Cannot append to the store {str(self.path)!r}: {str(error.strerror or error).rstrip('.')}. "
                "Its existing records are intact. Fix the error and run again, or pass another store."
            ) from error


def _serialize_record(record: TuningRecord) -> bytes:
    times = [[config.gemm_type, list(map(int, config)), time] for config, time in record.seconds.items()]
    fields = {_VERSION_KEY: VERSION, **record.conditions._asdict(), "shape": record.shape, "seconds": times}
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def _parse_record(line: bytes) -> TuningRecord | None:
    try:
        fields = json.loads(line)
        if fields[_VERSION_KEY] != VERSION:
            return None
        conditions = Conditions(*(fields[name] for name in Conditions._fields))
        shape = Shape(*(validate_integer("A size", size) for size in fields["shape"]))
        seconds = {
            validate_config(GemmType(gemm_type).config_kind, leaf): float(time)
            for gemm_type, leaf, time in fields["seconds"]
        }
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError, WorkbenchError):
        return None
    has_valid_conditions = all(isinstance(value, str | int) for value in conditions)
    has_valid_times = bool(seconds) and all(0 < time < math.inf for time in seconds.values())
    return (
        TuningRecord(conditions, shape, seconds)
        if has_valid_conditions and has_valid_times and all(shape)
        else None
    )
