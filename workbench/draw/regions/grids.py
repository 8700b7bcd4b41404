"""Lays out the buffers of a viewport as grids, and draws their static elements: slots, rulers, arrows and outlines.

An element's offset is its row label plus its column label. Dotted lines represent omitted rows and columns."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from workbench.draw.core import palette
from workbench.draw.core.markup import Markup, join_markup, make_key, tag
from workbench.draw.core.picture import Picture, estimate_text_width
from workbench.draw.regions.viewport import BufferLocation, BufferWindow, ElementStatus, Viewport
from workbench.support.formatting import format_count

ELEMENT_SIZE = 22  # pixels
_PITCH = ELEMENT_SIZE + 2
_ELLIPSIS_SIZE = 9  # the space for a dotted line
_HEADER_HEIGHT = 50  # for the name, the shape and the column ruler
_RULER_FONT_SIZE = 9
_MAX_WIDTH = 1180  # grids wrap to a new row beyond this


class PixelPosition(NamedTuple):
    x: float
    y: float


def make_location_key(location: BufferLocation) -> str:
    return make_key("cell", f"{location.level}_{location.offset}")


def render_text(
    text: object, x: float, y: float, size: float, anchor: str | None = None, **attributes: object
) -> Markup:
    return tag("text", text, x=x, y=y, font_size=size, text_anchor=anchor, **attributes)


def _render_muted_text(
    text: object, x: float, y: float, size: float = _RULER_FONT_SIZE, anchor: str | None = None
) -> Markup:
    return render_text(text, x, y, size, anchor, fill_opacity=palette.MUTED_OPACITY)


def render_square(position: PixelPosition, padding: float = 0, /, **attributes: object) -> Markup:
    size = ELEMENT_SIZE + 2 * padding
    return tag(
        "rect", x=position.x - padding, y=position.y - padding, width=size, height=size, rx=3, **attributes
    )


def _render_path(path: str, color: str = palette.GRAY, width: float = 1, **attributes: object) -> Markup:
    return tag(
        "path", d=path, fill="none", stroke=color, stroke_width=width, stroke_linecap="round", **attributes
    )


def render_slot(status: ElementStatus, position: PixelPosition, **attributes: object) -> Markup:
    """Render an empty location. A clipped one has a cross, and an unwritten one has a diagonal line."""
    color = palette.RED if status == "clipped" else palette.GRAY
    falling, rising = (
        f"M{position.x + 7:g} {position.y + 7:g}l8 8",
        f"M{position.x + 7:g} {position.y + 15:g}l8 -8",
    )
    symbol = {"clipped": falling + rising, "unwritten": rising}.get(status)
    box = render_square(
        position,
        fill=color,
        fill_opacity={"elsewhere": 0.25, "clipped": 0.08}.get(status, 0),
        stroke=color,
        stroke_opacity=0.8 if symbol else 0.4,
        stroke_dasharray="2.5 2" if symbol else None,
        **attributes,
    )
    return join_markup([box, _render_path(symbol, color, 1.3) if symbol else None])


def _compute_line_positions(lines: Sequence[int], extent: int) -> tuple[dict[int, float], list[float], float]:
    """Return the pixel position of each of `lines`, the positions of the dotted lines, and the total length."""
    starts, dots, position = {}, [], 0.0
    for previous, line in zip([-1, *lines], [*lines, extent]):
        if line > previous + 1:
            dots.append(position + _ELLIPSIS_SIZE / 2 - 1)
            position += _ELLIPSIS_SIZE
        if line < extent:
            starts[line] = position
            position += _PITCH
    return starts, dots, position


class BufferGrid:
    """The grid of one buffer's window, with its top left at `corner`."""

    def __init__(self, window: BufferWindow, name: str, description: str) -> None:
        self.window, self.name, self.description = window, name, description
        self.corner = PixelPosition(0, 0)
        self._column_xs, self._column_dots, self.content_width = _compute_line_positions(
            window.columns, min(window.width, window.size)
        )
        self._row_ys, self._row_dots, self.content_height = _compute_line_positions(
            window.rows, window.height
        )
        self.gutter = (
            round(estimate_text_width(str(max(window.rows, default=0) * window.width), _RULER_FONT_SIZE)) + 5
        )
        self.width = self.gutter + max(
            self.content_width, estimate_text_width(name, 13, True), estimate_text_width(description, 11)
        )
        self.height = _HEADER_HEIGHT + self.content_height

    @property
    def origin(self) -> PixelPosition:
        return PixelPosition(self.corner.x + self.gutter, self.corner.y + _HEADER_HEIGHT)

    def get_position(self, offset: int) -> PixelPosition:
        row, column = divmod(offset, self.window.width)
        return PixelPosition(self.origin.x + self._column_xs[column], self.origin.y + self._row_ys[row])

    def render_frame(self) -> Markup:
        """Render the name, the rulers and the dotted lines."""
        left, top = self.origin
        fragments = [
            render_text(self.name, left, top - 36, 13, font_weight="bold"),
            _render_muted_text(self.description, left, top - 21, 11),
        ]
        for row, y in self._row_ys.items():
            fragments.append(
                _render_muted_text(row * self.window.width, left - 4, top + y + 14, anchor="end")
            )
        for column, x in self._column_xs.items():
            size = min(
                _RULER_FONT_SIZE,
                _RULER_FONT_SIZE * ELEMENT_SIZE / estimate_text_width(f"+{column}", _RULER_FONT_SIZE),
            )
            fragments.append(
                _render_muted_text(f"+{column}", left + x + ELEMENT_SIZE / 2, top - 5, size, "middle")
            )
        lines = [f"M{left + x:g} {top + 2:g}v{self.content_height - 6:g}" for x in self._column_dots]
        lines += [f"M{left + 2:g} {top + y:g}h{self.content_width - 6:g}" for y in self._row_dots]
        return join_markup(
            [*fragments, _render_path("".join(lines), width=1.6, stroke_dasharray="0 6") if lines else None]
        )

    def render_outline(self, offsets: Collection[int], color: str) -> Markup:
        """Render a border around `offsets`. Adjacent sets each keep their own border."""
        corners = {self.get_position(offset) for offset in offsets}
        edges = []
        for x, y in sorted(corners):
            for dx, dy in (0, -1), (0, 1), (-1, 0), (1, 0):
                if PixelPosition(x + dx * _PITCH, y + dy * _PITCH) not in corners:
                    start = f"M{x - 1 + (dx > 0) * _PITCH:g} {y - 1 + (dy > 0) * _PITCH:g}"
                    edges.append(f"{start}{'h' if dy else 'v'}{_PITCH}")
        return _render_path("".join(edges), color, 2.4, class_="wb-outline")


class GridLayout:
    """The grids of a viewport from left to right, with an arrow for each copy."""

    def __init__(self, viewport: Viewport) -> None:
        self.viewport, self.grids = viewport, list[BufferGrid]()
        left, top, bottom = 0.0, 0.0, 0.0
        for level, (window, buffer) in enumerate(zip(viewport.windows, viewport.route.buffers)):
            grid = BufferGrid(
                window, buffer.name, buffer.description + ("" if window.is_complete else ", in part")
            )
            if level and left + self._compute_gap(level) + grid.width > _MAX_WIDTH:
                left, top = 0, bottom + 16
            left += self._compute_gap(level) if level else 0
            grid.corner = PixelPosition(round(left), top)
            left, bottom = left + grid.width, max(bottom, top + max(grid.height, _HEADER_HEIGHT + 2 * _PITCH))
            self.grids.append(grid)
        self._bottom = bottom
        self._has_fused_arrow = viewport.route.is_fused and not top
        self.width = max(grid.corner.x + grid.width for grid in self.grids)
        self.height = bottom + (30 if self._has_fused_arrow else 0)

    def get_position(self, location: BufferLocation) -> PixelPosition:
        return self.grids[location.level].get_position(location.offset)

    def _compute_gap(self, level: int) -> float:
        return max(44, estimate_text_width(self.viewport.route.names[level - 1], 11) + 14)

    def render_arrow(self, level: int) -> Markup:
        """Render the arrow of the copy that writes the buffer at `level`."""
        grid, gap = self.grids[level], self._compute_gap(level)
        tip_x, y = grid.corner.x - 7, grid.origin.y + ELEMENT_SIZE + 1
        line = _render_path(f"M{tip_x - gap + 14:g} {y:g}H{tip_x:g}m-5 -4l5 4l-5 4", width=1.5)
        return join_markup(
            [
                line,
                render_text(self.viewport.route.names[level - 1], tip_x + 7 - gap / 2, y - 8, 11, "middle"),
            ]
        )

    def render_fused_arrow(self) -> Markup | None:
        """Render the fused copy as an arrow below the buffers that it skips."""
        if not self._has_fused_arrow:
            return None
        first, last = (
            PixelPosition(grid.origin.x + grid.content_width / 2, grid.origin.y + grid.content_height + 4)
            for grid in (self.grids[0], self.grids[-1])
        )
        bottom_y = self._bottom + 24
        path = f"M{first.x:g} {first.y:g}V{bottom_y - 8:g}q0 8 8 8H{last.x - 8:g}q8 0 8 -8V{last.y:g}m-4 5l4 -5l4 5"
        text = f"fused: {format_count(len(self.viewport.route.fusion.regions or ()), 'region')}"
        return join_markup(
            [
                _render_path(path, palette.BLUE, 1.5),
                render_text(text, (first.x + last.x) / 2, bottom_y - 6, 11, "middle"),
            ]
        )


def draw_legend_entry(sample: Markup, text: str) -> Picture:
    """Draw `sample` at a reduced size, followed by `text`."""
    scaled_sample = tag("g", sample, transform="scale(0.75)")
    return Picture(
        join_markup([scaled_sample, _render_muted_text(text, ELEMENT_SIZE, 12.5, 11)]),
        ELEMENT_SIZE + estimate_text_width(text, 11),
        17,
    )
