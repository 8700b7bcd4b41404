"""The output panels of the heuristics view: the leaf map, the tile diagram and the list of problems.

Each panel owns its widgets and redraws them from the state that the view passes in."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import ipywidgets

from workbench.draw.core.markup import render_muted, render_note, render_root, render_title
from workbench.draw.core.picture import Picture, draw_label
from workbench.draw.gemm_tile import draw_packing, tile_picture
from workbench.draw.heuristics.cards import render_file_status, render_problems
from workbench.draw.heuristics.leaf_map import LeafMap, draw_leaf_map, plot_leaf_map
from workbench.draw.heuristics.tree_index import TreeIndex
from workbench.heuristics import Departure, Finding, GemmType, Heuristics, Shape
from workbench.heuristics.leaves import validate_config
from workbench.support.errors import WorkbenchError

from ..base.canvas import Canvas
from ..base.controls import build_toolbar, set_html
from ..base.view import View
from .browser_widgets import PointerChart

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class LeafMapPanel:
    """A map of the leaf that each shape reaches, over two of its sizes.

    The dropdowns call `on_axes(across, up)` with two size names, and the pointer calls `on_point(x, y)`.
    """

    TITLE = "Which leaf wins?"

    def __init__(
        self,
        view: View,
        axes: tuple[str, str],
        on_axes: Callable[[str, str], object],
        on_point: Callable[[float, float], object],
    ) -> None:
        self._view, self._axes, self._on_axes = view, axes, on_axes
        self.leaf_map: LeafMap | None = None
        self.figure: Figure | None = None
        self.chart = view.bind_control(PointerChart(), lambda point: on_point(*point[:2]), "point")
        self.axis_dropdowns = [self._create_axis_dropdown(0, "across"), self._create_axis_dropdown(1, "up")]
        self.axis_dropdowns[0].add_class("wb-push")
        title = ipywidgets.HTML()
        set_html(title, render_title(self.TITLE))
        header = build_toolbar(title, *self.axis_dropdowns).add_class("wb-pane-title")
        self.widget = ipywidgets.VBox([header, self.chart])

    def _create_axis_dropdown(self, axis_index: int, description: str) -> Any:
        def set_axis(name: str) -> None:
            # Selecting the size that the other axis shows swaps the axes.
            other_name = self._axes[axis_index] if name in self._axes else self._axes[1 - axis_index]
            self._on_axes(*((other_name, name) if axis_index else (name, other_name)))

        dropdown = ipywidgets.Dropdown(
            options=Shape._fields,
            value=self._axes[axis_index],
            description=description,
            layout={"width": "auto", "flex": "none"},
        )
        return self._view.bind_control(dropdown, set_axis)

    def show_map(
        self, tree_index: TreeIndex, shape: Shape, axes: tuple[str, str], limits: Shape, selected_node: int
    ) -> None:
        """Plot `axes` up to `limits`, with the other sizes fixed by `shape`, and outline `selected_node`."""
        self._axes = axes
        for dropdown, name in zip(self.axis_dropdowns, axes):
            self._view.sync_control(dropdown, value=name)
        try:
            self.leaf_map = LeafMap(tree_index, shape, axes, limits)
        except WorkbenchError as error:
            self.leaf_map, self.chart.content = None, str(render_root(render_note(error)))
        else:
            self.figure = plot_leaf_map(self.leaf_map, selected_node, self.figure)
            self.chart.content = str(draw_leaf_map(self.leaf_map, self.figure).inline_svg)


class TilePanel:
    """A diagram of how one leaf tiles and packs a GEMM."""

    TITLE = "How is it tiled and packed?"

    def __init__(self) -> None:
        self._title = ipywidgets.HTML()
        self.chart = PointerChart()
        self.widget = ipywidgets.VBox([build_toolbar(self._title).add_class("wb-pane-title"), self.chart])

    def show_tile(self, picture: Picture, leaf: int | None) -> None:
        set_html(self._title, render_title(self.TITLE, render_muted("" if leaf is None else f"leaf {leaf}")))
        self.chart.content = str(picture.inline_svg)


def draw_leaf_tile(heuristics: Heuristics, tree_index: TreeIndex, leaf: int | None, shape: Shape) -> Picture:
    """Draw the tile of `leaf` for `shape`. A GEMM type takes its tile from the matching configuration tree."""
    if leaf is None:
        return draw_label("Click a leaf.", muted=True)
    leaf_value = tree_index.get_leaf_value(leaf)
    if not isinstance(leaf_value, GemmType):
        return tile_picture(leaf_value, shape)
    with suppress(WorkbenchError):  # the configuration tree may be missing, or too deep
        decision = heuristics.tree(leaf_value.config_kind, *tree_index.tree.key[1:]).decide(*shape)
        return tile_picture(validate_config(leaf_value.config_kind, decision.value), shape)
    return draw_packing(leaf_value)


class ProblemsPanel:
    """The file's format departures and analysis findings, with a button that starts the analysis."""

    def __init__(
        self, view: View, on_click: Callable[[str], object], on_analyze: Callable[[], object]
    ) -> None:
        self._status = ipywidgets.HTML()
        self.analyze_button = view.create_button(
            "Analyse", "A large tree can take a minute or more", on_analyze
        )
        self.header = build_toolbar(self._status, self.analyze_button)
        self.canvas = Canvas(view.guard_callback(on_click), height=190, pans=False, shrinks=True)

    def show_problems(
        self, heuristics: Heuristics, departures: Sequence[Departure], findings: list[Finding] | None
    ) -> None:
        """List `departures` and `findings`. `findings` is None if the file has not been analysed."""
        set_html(self._status, render_file_status(departures, findings) if heuristics.trees else None)
        self.analyze_button.layout.display = None if findings is None else "none"
        self.canvas.layout.display = None if findings or departures else "none"
        self.canvas.show(render_root(render_problems(heuristics, departures, findings or [])))
