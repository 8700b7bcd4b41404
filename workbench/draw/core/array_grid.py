"""Draws an array as grids of elements. The last two axes form a grid, the third from last repeats it
horizontally, and the other axes repeat it vertically. A large array is shown through a window: one index range
for each axis."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product

import numpy as np

from workbench.draw.core import palette
from workbench.draw.core.formatting import format_value
from workbench.draw.core.markup import join_markup, tag
from workbench.draw.core.picture import (
    Picture,
    draw_label,
    estimate_text_width,
    stack_horizontally,
    stack_vertically,
)
from workbench.expr.scalar import Array, Shape

ElementIndex = tuple[int, ...]
ArrayWindow = tuple[range, ...]
_ELEMENT_HEIGHT, _FONT_SIZE = 21, 11


def compute_window(
    shape: Shape, index: ElementIndex, max_columns: int = 8, max_rows: int = 6, max_grids: int = 6
) -> ArrayWindow:
    """Return the page of `shape` that contains `index`. Pages are aligned, so nearby indices share a window."""
    sizes: list[int] = []
    for axis_from_end, size in enumerate(reversed(shape)):
        max_size = (max_columns, max_rows)[axis_from_end] if axis_from_end < 2 else min(max_grids, 3)
        sizes.insert(0, max(min(size, max_size), 1))
        max_grids //= sizes[0] if axis_from_end >= 2 else 1
    starts = [position - position % size for position, size in zip(index, sizes)]
    return tuple(range(start, min(start + size, end)) for start, size, end in zip(starts, sizes, shape))


def format_index(index: Sequence[object]) -> str:
    return f"[{', '.join(map(str, index))}]" if index else ""


def format_window(shape: Shape, window: ArrayWindow) -> str:
    """Format `window` as a slice, or return an empty string if it covers all of `shape`."""
    if all(len(axis_range) == size for axis_range, size in zip(window, shape)):
        return ""
    return format_index(
        [
            axis_range.start if len(axis_range) == 1 else f"{axis_range.start}:{axis_range.stop}"
            for axis_range in window
        ]
    )


def draw_array(
    array: Array,
    window: ArrayWindow,
    get_color: Callable[[ElementIndex], str],
    get_attributes: Callable[[ElementIndex], Mapping[str, object]] = lambda index: {},
) -> Picture:
    """Draw the elements of `array` in `window`.

    `get_color` and `get_attributes` receive each element's index. The attributes go on its SVG group, except for
    `tooltip`, which becomes its title."""
    texts = _format_values({index: array[index] for index in product(*window)})
    if not texts:
        return draw_label("no elements", muted=True)
    width = max(26, max(estimate_text_width(text, _FONT_SIZE) for text in texts.values()) + 6)

    def draw_element(index: ElementIndex) -> Picture:
        attributes, color = dict(get_attributes(index)), get_color(index)
        is_false = array.dtype == bool and not array[index]
        opacity = palette.FILL_OPACITY / 3 if is_false else palette.FILL_OPACITY
        square = tag(
            "rect",
            width=width,
            height=_ELEMENT_HEIGHT,
            rx=2,
            fill=color,
            fill_opacity=opacity,
            stroke=color,
            stroke_opacity=0.45,
        )
        text = tag("text", texts[index], x=width / 2, y=14.5, font_size=_FONT_SIZE, text_anchor="middle")
        tooltip = tag("title", attributes.pop("tooltip", f"{format_index(index)} = {array[index]!s}"))
        return Picture(
            tag("g", join_markup([tooltip, square, text]), class_="wb-cell", **attributes),
            width,
            _ELEMENT_HEIGHT,
        )

    def draw_grid(outer_index: ElementIndex) -> Picture:
        rows = [
            [outer_index + row + column for column in product(*window[-1:])]
            for row in product(*window[-2:-1])
        ]
        grid = stack_vertically(
            [stack_horizontally([draw_element(index) for index in row], 1) for row in rows], 1
        )
        return (
            stack_vertically([draw_label(format_index(outer_index), 10, muted=True), grid], 1)
            if outer_index
            else grid
        )

    grid_rows = [
        [draw_grid(leading_index + trailing_index) for trailing_index in product(*window[-3:-2])]
        for leading_index in product(*window[:-3])
    ]
    return stack_vertically([stack_horizontally(grid_row, 9) for grid_row in grid_rows], 5)


def _format_values(values: Mapping[ElementIndex, object]) -> dict[ElementIndex, str]:
    """Format `values`. If any finite magnitude is at least 0.5, round floats to two decimals to keep columns
    narrow."""
    floats = {index: float(value) for index, value in values.items() if isinstance(value, np.floating)}
    has_large_value = any(0.5 <= abs(value) < np.inf for value in floats.values())
    rounded = {index: round(value, 2) for index, value in floats.items() if has_large_value}
    return {index: format_value(rounded.get(index, value)) for index, value in values.items()}
