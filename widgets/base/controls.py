"""Layout containers and controls that several views share."""

from typing import Any

import ipywidgets

from workbench.draw.core.markup import render_root


def build_toolbar(*controls: Any) -> Any:
    return ipywidgets.HBox(controls).add_class("wb-toolbar")


def build_columns(*children: Any, weights: tuple[int, ...] = ()) -> Any:
    """Lay out `children` side by side, with widths proportional to `weights` (equal by default)."""
    for child, weight in zip(children, weights or [1] * len(children)):
        child.layout.flex, child.layout.min_width = f"{weight} 1 0", "0"
    return ipywidgets.HBox(children)


def set_html(widget: Any, *children: object) -> None:
    """Replace the content of the HTML `widget` with `children`."""
    widget.value = str(render_root(*children))


def build_slider(description: str, max_value: int, readout: bool = False) -> Any:
    # The value is sent only on release, because continuous events would queue behind a slow redraw.
    layout = {"flex": "1 1 160px", "width": "auto"}
    return ipywidgets.IntSlider(
        max=max_value, description=description, continuous_update=False, readout=readout, layout=layout
    )
