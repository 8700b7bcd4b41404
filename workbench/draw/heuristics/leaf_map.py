"""Maps which leaf a tree selects over a two-dimensional slice of the space of GEMM shapes.

Both axes are logarithmic, so a test of one size is an axis-aligned boundary and a test of a ratio is a diagonal
one."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from workbench.draw.core import palette
from workbench.draw.core.figures import POINTS_PER_INCH, convert_figure
from workbench.draw.core.markup import join_markup, tag
from workbench.draw.core.picture import Picture
from workbench.draw.heuristics.tree_index import TreeIndex, expand_limits
from workbench.heuristics import Shape
from workbench.heuristics.leaves import validate_choice
from workbench.support.arithmetic import ceil_div
from workbench.support.errors import WorkbenchError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WIDTH, _HEIGHT = 372, 262
_PLOT_LEFT, _PLOT_BOTTOM, _PLOT_WIDTH, _PLOT_HEIGHT = 52, 36, 306, 222
_FONT_SIZE, _MAX_LABELS = 11, 16
_MARGIN_OCTAVES = 0.3  # beyond the minimum and the maximum size

_SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")

Mask = NDArray[np.bool_]
Scales = tuple[tuple[str, int], ...]  # the name and the limit of each axis


class LogAxis:
    """A logarithmic axis from 1 to `limit`, divided into bins. `sizes` holds the sampled size of each bin."""

    def __init__(self, name: str, limit: int, bin_count: int, exact_sizes: list[float]) -> None:
        self.name, self.limit, self.bin_count = name, limit, bin_count
        self._octaves = math.log2(limit) + 2 * _MARGIN_OCTAVES
        bin_centers = (np.arange(bin_count) + 0.5) / bin_count * self._octaves - _MARGIN_OCTAVES
        self.sizes = np.exp2(bin_centers).round().clip(1, limit).astype(np.int64)
        # A region that is one size wide would otherwise be missed between two samples.
        for size in exact_sizes:
            if 1 <= size <= limit:
                self.sizes[self.find_bin(self.compute_fraction(size))] = round(size)

    def compute_fraction(self, size: float) -> float:
        """Return the position of `size` on the axis, from 0 to 1."""
        return (math.log2(size) + _MARGIN_OCTAVES) / self._octaves

    def find_bin(self, fraction: float) -> int:
        return min(max(int(fraction * self.bin_count), 0), self.bin_count - 1)


class LeafMap:
    """The leaf of each shape that differs from `shape` only in the two sizes that `axes` names."""

    def __init__(
        self, tree_index: TreeIndex, shape: Shape, axes: tuple[str, str], limits: Shape | None = None
    ) -> None:
        self.tree_index, self.shape = tree_index, shape
        axis_limits = expand_limits(limits or tree_index.limits, shape)
        # The cost grows with the number of nodes visited, so a large tree gets fewer samples.
        node_count = len(tree_index.depths)
        bin_count = 192 if node_count <= 100 else 96 if node_count <= 1000 else 48
        self.x_axis, self.y_axis = (
            LogAxis(
                name,
                getattr(axis_limits, name),
                bin_count,
                [*tree_index.equalities[name], getattr(shape, name)],
            )
            for name in validate_axes(*axes)
        )
        self.scales: Scales = tuple((axis.name, axis.limit) for axis in (self.x_axis, self.y_axis))
        sizes = {
            **shape._asdict(),
            self.x_axis.name: self.x_axis.sizes,
            self.y_axis.name: self.y_axis.sizes[:, None],
        }
        self.leaves = tree_index.tree.leaf_ids(**sizes)
        self.ranks = tree_index.get_ranks(self.leaves)

    def get_shape_at(self, x: float, y: float) -> Shape:
        """Return the shape at (`x`, `y`), which are fractions of the plot's width and height."""
        sizes = {
            axis.name: int(axis.sizes[axis.find_bin(fraction)])
            for axis, fraction in ((self.x_axis, x), (self.y_axis, y))
        }
        return self.shape._replace(**sizes)

    def compute_mask(self, node: int) -> Mask:
        """Return the mask of the bins whose path passes through `node`."""
        leaf_ranks = self.tree_index.ranks[node]
        return (self.ranks >= leaf_ranks.start) & (self.ranks < leaf_ranks.stop)

    def find_center(self, node: int) -> tuple[float, float] | None:
        """Return the point of the region of `node` that is nearest to its centroid, or None if the region is
        empty."""
        points = (np.argwhere(self.compute_mask(node)) + 0.5) / self.y_axis.bin_count
        if not len(points):
            return None
        y, x = points[np.square(points - points.mean(axis=0)).sum(axis=1).argmin()]
        return float(x), float(y)


def validate_axes(x_name: str, y_name: str) -> tuple[str, str]:
    if validate_choice("a size", x_name, Shape._fields) == validate_choice("a size", y_name, Shape._fields):
        raise WorkbenchError(f"The map's axes are both {x_name}. Choose two of m, n, k and b.")
    return x_name, y_name


def _trace_borders(bins: NDArray[np.generic]) -> NDArray[np.float64]:
    """Return the line segments between unequal `bins`, as a row of x and a row of y with NaN between segments."""
    lines = []
    for is_transposed, grid in enumerate((bins, bins.T)):
        differs = np.pad(grid[1:] != grid[:-1], ((0, 0), (1, 1)))
        rows, columns = np.nonzero(differs[:, 1:] != differs[:, :-1])  # the two ends of each run
        ends = np.array([columns, rows + 1], np.float64).reshape(2, -1, 2)
        runs = np.pad(ends, ((0, 0), (0, 0), (0, 1)), constant_values=np.nan).reshape(2, -1)
        lines.append(runs[::-1] if is_transposed else runs)
    return np.hstack(lines)


def _position_labels(leaf_map: LeafMap) -> list[tuple[float, float, str]]:
    """Return (x, y, leaf id) for each of the largest regions in which its label fits."""
    leaves, areas = np.unique(leaf_map.leaves, return_counts=True)
    bin_count, labels = leaf_map.y_axis.bin_count, []
    for index in np.argsort(-areas)[:_MAX_LABELS]:
        leaf = int(leaves[index])
        x, y = leaf_map.find_center(leaf) or (0, 0)
        half_width, half_height = (3.2 * len(str(leaf)) + 1) / _PLOT_WIDTH, 5 / _PLOT_HEIGHT
        corners = np.array([[y - half_height, y + half_height], [x - half_width, x + half_width]]) * bin_count
        if corners.min() >= 0 and corners.max() < bin_count:
            (bottom, top), (left, right) = corners.astype(int)
            if (leaf_map.leaves[bottom : top + 1, left : right + 1] == leaf).mean() > 0.8:
                labels.append((x, y, str(leaf)))
    return labels


def _format_size(size: int) -> str:
    return str(size) if size < 10_000 else f"2{str(size.bit_length() - 1).translate(_SUPERSCRIPTS)}"


def _create_figure() -> Figure:
    from matplotlib.figure import Figure

    text_color = palette.LIGHT["text"]
    figure = Figure(figsize=(_WIDTH / POINTS_PER_INCH, _HEIGHT / POINTS_PER_INCH))
    axes = figure.add_axes(
        (_PLOT_LEFT / _WIDTH, _PLOT_BOTTOM / _HEIGHT, _PLOT_WIDTH / _WIDTH, _PLOT_HEIGHT / _HEIGHT)
    )
    axes.imshow(np.zeros((1, 1, 4)), extent=(0, 1, 0, 1), origin="lower", aspect="auto", interpolation="none")
    axes.plot([], [], color=text_color, linewidth=0.6, alpha=0.45)  # borders
    axes.plot([], [], color=text_color, linewidth=2, clip_on=False)  # the selected region
    axes.plot([], [], color=text_color, linewidth=0.7, linestyle=(0, (2, 3)))  # crosshairs
    axes.plot([], [], color=text_color, marker="o", markersize=9, mec="#fffffe", mew=1.5, clip_on=False)
    axes.tick_params(color=palette.GRAY, labelcolor=text_color, labelsize=_FONT_SIZE)
    axes.spines[:].set_color(palette.GRAY)
    # With fixed positions, matplotlib does not measure every tick label on each redraw.
    axes.set_title("", y=1)
    axes.xaxis.set_label_coords(0.4, -21 / _PLOT_HEIGHT)
    axes.yaxis.set_label_coords(-44 / _PLOT_WIDTH, 0.5)
    return figure


def _set_ticks(figure: Figure, scales: Scales) -> None:
    axes = figure.axes[0]
    for (name, limit), plot_axis in zip(scales, (axes.xaxis, axes.yaxis)):
        axis, octaves = LogAxis(name, limit, 1, []), limit.bit_length() - 1
        sizes = [2**exponent for exponent in range(0, octaves + 1, ceil_div(octaves, 7))]
        plot_axis.set_ticks(
            [axis.compute_fraction(size) for size in sizes], [_format_size(size) for size in sizes]
        )
        plot_axis.set_label_text(name, color=palette.LIGHT["text"], size=13, weight="bold", rotation=0)


@lru_cache(maxsize=32)
def _draw_axes(scales: Scales) -> Picture:
    """Draw only the axes. They are cached, because they take half of the drawing time and no slider changes them."""
    figure = _create_figure()
    _set_ticks(figure, scales)
    return convert_figure(figure)


def plot_leaf_map(leaf_map: LeafMap, selected: int | None = None, figure: Figure | None = None) -> Figure:
    """Plot `leaf_map`, with a dot at its shape and an outline around the region of the node `selected`.

    Reusing the `figure` of an earlier call is several times faster than creating one."""
    figure = figure or _create_figure()
    axes, text_color, bin_count = figure.axes[0], palette.LIGHT["text"], leaf_map.y_axis.bin_count
    borders, outline, crosshairs, dot = axes.lines
    axes.images[0].set_data(leaf_map.tree_index.compute_rgba(leaf_map.ranks))
    borders.set_data(_trace_borders(leaf_map.ranks) / bin_count)
    region = np.zeros((1, 1), bool) if selected is None else leaf_map.compute_mask(selected)
    outline.set_data((_trace_borders(np.pad(region, 1)) - 1) / bin_count)
    _set_ticks(figure, leaf_map.scales)
    x, y = (
        axis.compute_fraction(getattr(leaf_map.shape, axis.name))
        for axis in (leaf_map.x_axis, leaf_map.y_axis)
    )
    crosshairs.set_data([0, x, x], [y, y, 0])
    dot.set_data([x], [y])
    for old_text in list(axes.texts):
        old_text.remove()
    axis_names = leaf_map.x_axis.name, leaf_map.y_axis.name
    fixed_sizes = ", ".join(
        f"{name} = {size:,}" for name, size in leaf_map.shape._asdict().items() if name not in axis_names
    )
    axes.text(
        1,
        -32 / _PLOT_HEIGHT,
        f"at {fixed_sizes}",
        ha="right",
        color=text_color,
        alpha=palette.MUTED_OPACITY,
        size=_FONT_SIZE,
    )
    for left, bottom, text in _position_labels(leaf_map):
        # Shift a label that the dot would cover.
        shift = (
            15 / _PLOT_HEIGHT
            if abs(left - x) * _PLOT_WIDTH < 14 and abs(bottom - y) * _PLOT_HEIGHT < 11
            else 0
        )
        height = y + shift if shift else bottom
        axes.text(left, height, text, ha="center", va="center", color=text_color, size=_FONT_SIZE)
    return figure


def draw_leaf_map(leaf_map: LeafMap, figure: Figure) -> Picture:
    """Convert a figure from `plot_leaf_map` to a picture. The element with `data-plot` covers exactly the plot
    area."""
    figure.axes[0].set_axis_off()
    picture = convert_figure(figure)
    figure.axes[0].set_axis_on()
    plot = tag(
        "rect",
        x=_PLOT_LEFT,
        y=_HEIGHT - _PLOT_BOTTOM - _PLOT_HEIGHT,
        width=_PLOT_WIDTH,
        height=_PLOT_HEIGHT,
        fill="transparent",
        data_plot="",
    )
    return Picture(
        join_markup([_draw_axes(leaf_map.scales).body, picture.body, plot]), picture.width, picture.height
    )
