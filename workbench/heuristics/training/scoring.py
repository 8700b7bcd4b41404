"""Regret: the time of the selected configuration relative to the best one measured for the same shape.

The regret of an unmeasured choice is unknown. Such shapes are counted, and excluded from the statistics."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from workbench.heuristics.collection import Heuristics
from workbench.heuristics.leaves import GEMM_TYPE, KINDS, Config, validate_choice
from workbench.heuristics.timing_tables.timings import Timings
from workbench.support.errors import WorkbenchError
from workbench.support.rendering import render_subject


@dataclass(frozen=True, eq=False, repr=False)
class Regret:
    """For each shape: the selected configuration, its time (NaN if unmeasured), and the best time measured."""

    shapes: NDArray[np.int64]
    choices: tuple[Config | None, ...]
    seconds: NDArray[np.float64]
    best_seconds: NDArray[np.float64]

    def __repr__(self) -> str:
        scored_count = len(self.shapes) - self.unknown
        statistics = (
            f"{self.geometric_mean - 1:.1%} over the best, worst {self.worst - 1:.1%}, "
            if scored_count
            else ""
        )
        return f"<Regret: {statistics}{scored_count:,} shapes scored, {self.unknown:,} with an unmeasured choice>"

    def _repr_svg_(self) -> str:
        return render_subject(self)

    @property
    def ratios(self) -> NDArray[np.float64]:
        """Each shape's time divided by its best time; 1 is optimal."""
        return self.seconds / self.best_seconds

    @property
    def unknown(self) -> int:
        return int(np.isnan(self.seconds).sum())

    @property
    def geometric_mean(self) -> float:
        return float(np.exp(np.nanmean(np.log(self.ratios)))) if self.unknown < len(self.shapes) else np.nan

    @property
    def worst(self) -> float:
        return float(np.fmax.reduce(self.ratios))

    @property
    def lost_seconds(self) -> float:
        """The time lost by running each scored shape once."""
        return float(np.nansum(self.seconds - self.best_seconds))


def regret(
    heuristics: Heuristics, timings: Timings, *, target: str, dtype: str = "f32", kind: str | None = None
) -> Regret:
    """Score the configurations that `heuristics` selects, or only the tree of `kind` with the others optimal."""
    columns_by_type = timings.group_columns_by_type()
    if kind is None and len(columns_by_type) == 1 and heuristics.find(GEMM_TYPE, target, dtype) is None:
        kind = next(iter(columns_by_type)).config_kind

    def query_tree(kind: str) -> NDArray[np.object_]:
        tree = heuristics.tree(kind, target, dtype)
        return tree.get_leaf_values(tree.leaf_ids(*timings.shapes.T))

    if kind is not None and validate_choice("a heuristic type", kind, KINDS) != GEMM_TYPE:
        timings = Timings.from_rows(_filter_by_kind(timings, kind))
        return _score_choices(timings, list(query_tree(kind)))
    packing = query_tree(GEMM_TYPE)
    choices = np.full(len(timings), None, object)
    for gemm_type in set(packing):
        rows = packing == gemm_type
        if kind is None and heuristics.find(gemm_type.config_kind, target, dtype):
            choices[rows] = query_tree(gemm_type.config_kind)[rows]
        elif kind is not None and (columns := columns_by_type.get(gemm_type)):
            fastest = np.nan_to_num(timings.seconds[:, columns], nan=np.inf).argmin(axis=1)
            choices[rows] = np.fromiter((timings.configs[columns[index]] for index in fastest), object)[rows]
    return _score_choices(timings, list(choices))


def regret_of(config: Config, timings: Timings) -> Regret:
    """Score `config` as the choice for every shape in `timings`."""
    return _score_choices(timings, [config] * len(timings))


def best_single(timings: Timings) -> Config:
    """Return the configuration with the lowest regret, among those measured on the most shapes of `timings`."""
    scores = {config: regret_of(config, timings) for config in timings.configs}
    return min(scores, key=lambda config: (scores[config].unknown, scores[config].geometric_mean))


def _filter_by_kind(timings: Timings, kind: str) -> Timings:
    columns = [
        column for column, config in enumerate(timings.configs) if config.gemm_type.config_kind == kind
    ]
    if not columns:
        raise WorkbenchError(f"No timing is of {kind}. Measure some, or name another tree.")
    return Timings(
        timings.shapes, tuple(timings.configs[column] for column in columns), timings.seconds[:, columns]
    )


def _score_choices(timings: Timings, choices: Sequence[Config | None]) -> Regret:
    column_of: dict[Config | None, int] = {config: column for column, config in enumerate(timings.configs)}
    columns = np.array([column_of.get(choice, -1) for choice in choices])
    seconds = np.where(columns >= 0, timings.seconds[np.arange(len(timings)), columns], np.nan)
    return Regret(timings.shapes, tuple(choices), seconds, np.nanmin(timings.seconds, axis=1))
