"""Measured times on one machine, as a table of shapes by configurations.

NaN marks a pair that was not measured, and is treated as neither fast nor slow."""

import csv
import io
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from workbench.heuristics.features import Shape, validate_shapes
from workbench.heuristics.leaves import FIELDS, Config, GemmType
from workbench.heuristics.text import FilePath, open_text
from workbench.heuristics.timing_tables import reader
from workbench.heuristics.timing_tables.header import TableOptions
from workbench.support.errors import WorkbenchError
from workbench.support.files import write_atomically

MAX_PAIRS = 10_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Timings:
    """`seconds[i, j]` is the time of `configs[j]` on `shapes[i]`, a row of (m, n, k, b)."""

    shapes: NDArray[np.int64]
    configs: tuple[Config, ...]
    seconds: NDArray[np.float64]

    def __repr__(self) -> str:
        measured_count = np.isfinite(self.seconds).sum()
        return f"<Timings: {len(self):,} shapes, {len(self.configs):,} configurations, {measured_count:,} measured>"

    def __len__(self) -> int:
        return len(self.shapes)

    def __iter__(self) -> Iterator[tuple[Shape, Config, float]]:
        """Yield each measurement as (shape, configuration, seconds), which `from_rows` accepts."""
        for row, column in np.argwhere(np.isfinite(self.seconds)).tolist():
            yield Shape(*self.shapes[row].tolist()), self.configs[column], self.seconds.item(row, column)

    @classmethod
    def from_rows(cls, rows: Iterable[tuple[Sequence[int], Config, float]]) -> "Timings":
        """Build a table from (shape, configuration, seconds) `rows`. Repeats give their median; NaN is skipped."""
        repeats = defaultdict(list)
        for shape, config, seconds in rows:
            if not isinstance(config, Config):
                raise WorkbenchError(
                    f"{config!r} is not a configuration. Use NativeConfig, ReshapedOnlyRhsConfig or ReshapedConfig."
                )
            if not isinstance(seconds, (float, Real)) or seconds <= 0 or seconds == math.inf:
                raise WorkbenchError(f"A time must be > 0, or NaN if unknown, got {seconds!r} for {shape}.")
            if not math.isnan(seconds):
                repeats[(*shape, 1) if len(shape) == 3 else tuple(shape), config].append(seconds)
        if not repeats:
            raise WorkbenchError("There are no timings. Give at least one shape, configuration and time.")
        distinct_shapes = list({shape for shape, _ in repeats})
        shapes, row_indices = np.unique(validate_shapes(distinct_shapes), axis=0, return_inverse=True)
        if not shapes.all():
            raise WorkbenchError("A timed shape has a size of 0. Remove the empty GEMMs.")
        configs = sorted({config for _, config in repeats}, key=lambda config: (len(config), config))
        if len(shapes) * len(configs) > MAX_PAIRS:
            raise WorkbenchError(
                f"{len(shapes):,} shapes by {len(configs):,} configurations exceeds the limit of "
                f"{MAX_PAIRS:,} pairs. Remove the configurations that are never the fastest."
            )
        row_of = dict(zip(distinct_shapes, row_indices.ravel().tolist()))
        column_of = {config: column for column, config in enumerate(configs)}
        table = np.full((len(shapes), len(configs)), np.nan)
        for (shape, config), times in repeats.items():
            table[row_of[shape], column_of[config]] = statistics.median(times)
        shapes.flags.writeable = table.flags.writeable = False
        return cls(shapes, tuple(configs), table)

    @classmethod
    def read_csv(
        cls, path: FilePath, *, encoding: str = "utf-8", **options: Unpack[TableOptions]
    ) -> "Timings":
        """Read the CSV file at `path`, which has a header and one measurement per row."""
        with open_text(path, encoding) as text:
            return cls.from_rows(reader.parse_csv(text, options))

    @classmethod
    def from_frame(cls, frame: Any, **options: Unpack[TableOptions]) -> "Timings":
        """Read the pandas DataFrame `frame`, which has one measurement per row."""
        return cls.from_rows(reader.parse_frame(frame, options))

    def save(self, path: FilePath) -> None:
        """Write a CSV file that `read_csv` reads back."""
        text = io.StringIO()
        writer = csv.DictWriter(text, [*Shape._fields, "gemm_type", *FIELDS, "seconds"], lineterminator="\n")
        writer.writeheader()
        for shape, config, seconds in self:
            fields = {name: int(value) for name, value in config._asdict().items()}
            writer.writerow({**shape._asdict(), "gemm_type": config.gemm_type, **fields, "seconds": seconds})
        with write_atomically(path) as file:
            file.write(text.getvalue().encode())

    def group_columns_by_type(self) -> dict[GemmType, list[int]]:
        """The columns of each GEMM type that was measured."""
        columns = defaultdict(list)
        for column, config in enumerate(self.configs):
            columns[config.gemm_type].append(column)
        return dict(columns)

    def split(self, held_out: int, seed: int = 0) -> tuple["Timings", "Timings"]:
        """Split the table by shape into a training table and a table of `held_out` random shapes."""
        if not isinstance(held_out, (int, np.integer)) or not 0 < held_out < len(self):
            raise WorkbenchError(
                f"held_out must be an integer >= 1 and below the shape count, {len(self)}, got {held_out!r}."
            )
        is_held_out = np.random.default_rng(seed).permutation(len(self)) < held_out
        return self._select_rows(~is_held_out), self._select_rows(is_held_out)

    def _select_rows(self, rows: NDArray[np.bool_]) -> "Timings":
        return Timings.from_rows(Timings(self.shapes[rows], self.configs, self.seconds[rows]))
