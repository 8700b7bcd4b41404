"""Converts a matplotlib figure to a `Picture`, so that charts compose with other pictures and follow the theme."""

from __future__ import annotations

import io
import re
import warnings
from typing import TYPE_CHECKING

from workbench.draw.core import palette
from workbench.draw.core.markup import Markup
from workbench.draw.core.picture import Picture

if TYPE_CHECKING:
    from matplotlib.figure import Figure


POINTS_PER_INCH = 72  # one point of a figure is one pixel of a picture


def convert_figure(figure: Figure) -> Picture:
    """Convert `figure` to a picture whose text stays SVG text and inherits the page's font and color."""
    from matplotlib import rc_context

    buffer = io.StringIO()
    with rc_context({"svg.fonttype": "none", "savefig.bbox": None}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser renders text with its own fonts
        figure.savefig(buffer, format="svg", transparent=True)
    text = buffer.getvalue()
    body = text[text.index('<g id="figure_1">') : text.rindex("</svg>")]

    def restyle_element(match: re.Match[str]) -> str:
        element = match[0].replace(palette.LIGHT["text"], "currentColor").replace("xlink:href", "href")
        return re.sub(r'font-family:[^;"]*;?', "", element)

    width, height = figure.get_size_inches() * POINTS_PER_INCH
    return Picture(Markup(re.sub("<[^>]*>", restyle_element, body)), float(width), float(height))
