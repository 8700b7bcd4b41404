"""Charts regret: each shape's time divided by its best measured time, for one or more selection policies.

The left panel shows the distribution of regret, and the right panel shows regret against the FLOPs of the GEMM."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np

from workbench.draw.core import palette
from workbench.draw.core.figures import POINTS_PER_INCH, convert_figure
from workbench.draw.core.formatting import format_quantity, truncate_start
from workbench.draw.core.markup import sanitize_text
from workbench.draw.core.picture import Picture, add_title
from workbench.heuristics import Regret
from workbench.support.errors import WorkbenchError
from workbench.support.formatting import format_count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WIDTH, _PLOT_HEIGHT, _LEGEND_ROW_HEIGHT, _FONT_SIZE = 740, 230, 19, 12
_LEFT_MARGIN, _BOTTOM_MARGIN, _PANEL_WIDTH = 46, 42, 316
_MAX_POINTS = 600  # per series, to limit the file size
_SERIES_STYLES = [
    (palette.BLUE, "o", "-"),
    (palette.ORANGE, "s", "--"),
    (palette.GREEN, "^", ":"),
    (palette.PURPLE, "D", "-."),
]


def _validate_regrets(regrets: Regret | Mapping[str, Regret]) -> Mapping[str, Regret]:
    regrets_by_name = {"chosen": regrets} if isinstance(regrets, Regret) else regrets
    if not (
        isinstance(regrets_by_name, Mapping)
        and regrets_by_name
        and all(isinstance(regret, Regret) for regret in regrets_by_name.values())
    ):
        raise WorkbenchError(
            f"regrets must be a Regret or a non-empty mapping of them, got {type(regrets).__name__}. "
            "Pass a Regret, or several by name: {'trees': regret(...), 'one tile': regret_of(...)}."
        )
    return regrets_by_name


def _format_summary(regret: Regret) -> str:
    scored_count = len(regret.shapes) - regret.unknown
    if not scored_count:
        return "none of its choices was measured"
    unmeasured_note = f"; {regret.unknown:,} more had an unmeasured choice" if regret.unknown else ""
    mean = f"{regret.geometric_mean - 1:+.1%}".replace("-", "−")
    shapes = format_count(scored_count, "shape")
    return f"{mean} (geometric mean), worst {regret.worst:.2f}×, on {shapes}{unmeasured_note}"


def regret_figure(regrets: Regret | Mapping[str, Regret]) -> Figure:
    """Return the chart of `regret_picture` as a matplotlib figure."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator, PercentFormatter

    regrets_by_name, text_color = _validate_regrets(regrets), palette.LIGHT["text"]
    height = _BOTTOM_MARGIN + _PLOT_HEIGHT + _LEGEND_ROW_HEIGHT * len(regrets_by_name) + 12
    figure = Figure(figsize=(_WIDTH / POINTS_PER_INCH, height / POINTS_PER_INCH))
    distribution_axes, flops_axes = (
        figure.add_axes(
            (left / _WIDTH, _BOTTOM_MARGIN / height, _PANEL_WIDTH / _WIDTH, _PLOT_HEIGHT / height)
        )
        for left in (_LEFT_MARGIN, _LEFT_MARGIN + _PANEL_WIDTH + 42)
    )
    min_ratio, max_ratio = 1.0, 1.1
    for index, ((name, regret), (color, marker, line_style)) in enumerate(
        zip(regrets_by_name.items(), cycle(_SERIES_STYLES))
    ):
        measured = np.flatnonzero(np.isfinite(regret.ratios))
        order = measured[np.argsort(regret.ratios[measured])]
        order = order[np.linspace(0, len(order) - 1, min(len(order), _MAX_POINTS)).round().astype(int)]
        ratios, flops = regret.ratios[order], 2 * regret.shapes[order].astype(np.float64).prod(axis=1)
        if len(order):
            min_ratio, max_ratio = min(min_ratio, ratios[0]), max(max_ratio, ratios[-1])
            quantiles = np.linspace(0, 1, len(order) + 1)
            distribution_axes.step(
                quantiles,
                [ratios[0], *ratios],
                color=color,
                linestyle=line_style,
                linewidth=2,
                zorder=9 - index,
            )
            flops_axes.plot(
                flops, ratios, marker, color=color, markersize=5, alpha=0.8, mew=0, zorder=9 - index
            )
        legend_y = 1 - (index + 0.5) * _LEGEND_ROW_HEIGHT / height
        legend_xs = [2 / _WIDTH, 20 / _WIDTH, 38 / _WIDTH]
        figure.add_artist(
            Line2D(legend_xs, [legend_y] * 3, color=color, ls=line_style, lw=2, marker=marker, markevery=[1])
        )
        caption = f"{sanitize_text(truncate_start(str(name), 32))}: {_format_summary(regret)}"
        figure.text(
            46 / _WIDTH, legend_y, caption, va="center", color=text_color, size=_FONT_SIZE, parse_math=False
        )

    margin = (max_ratio / min_ratio) ** 0.04
    for axes in distribution_axes, flops_axes:
        axes.set(yscale="log", ylim=(min_ratio / margin, max_ratio * margin))
        steps = (1, 2, 5) if max_ratio / min_ratio < 300 else (1,)
        linear_locator = MaxNLocator(6, steps=[1, 2, 2.5, 5, 10])
        axes.yaxis.set_major_locator(linear_locator if max_ratio / min_ratio < 6 else LogLocator(subs=steps))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio:g}×"))
        axes.grid(axis="y", color=palette.GRAY, alpha=0.25)
        axes.tick_params(color=palette.GRAY, labelcolor=text_color, labelsize=_FONT_SIZE)
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color(palette.GRAY)
        axes.yaxis.set_minor_locator(NullLocator())
    distribution_axes.set_xlim(0, 1)
    distribution_axes.xaxis.set_major_formatter(PercentFormatter(1))
    distribution_axes.set_xlabel("shapes, from least regret to most", color=text_color, size=_FONT_SIZE)
    all_flops = np.concatenate(
        [2 * regret.shapes.astype(np.float64).prod(axis=1) for regret in regrets_by_name.values()]
    )
    flops_axes.set(xscale="log", xlim=(all_flops.min() / 4, all_flops.max() * 4))
    flops_axes.xaxis.set_major_locator(LogLocator(numticks=6))
    flops_axes.xaxis.set_major_formatter(FuncFormatter(lambda tick, _: format_quantity(tick, "").strip()))
    flops_axes.xaxis.set_minor_locator(NullLocator())
    flops_axes.tick_params(labelleft=False)
    flops_axes.set_xlabel("FLOPs of the GEMM", color=text_color, size=_FONT_SIZE)
    return figure


def regret_picture(regrets: Regret | Mapping[str, Regret]) -> Picture:
    """Chart one `Regret`, or several by name, such as that of the trees and that of the best single configuration."""
    caption = "Each shape's time divided by its best measured time; 1× is optimal"
    return add_title(convert_figure(regret_figure(regrets)), "How much time does the choice lose?", caption)
