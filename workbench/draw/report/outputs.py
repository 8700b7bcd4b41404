"""Renders the outputs of a run: the range of each, its error against the reference, and a window of its values."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.comparison.arrays import ArrayComparison
from workbench.comparison.verification import Verification
from workbench.draw.core import palette
from workbench.draw.core.array_grid import compute_window, draw_array, format_window
from workbench.draw.core.formatting import format_shape
from workbench.draw.core.markup import (
    Markup,
    join_markup,
    render_error,
    render_muted,
    render_note,
    render_title,
    tag,
)
from workbench.draw.core.picture import render_picture
from workbench.draw.graph.cards import format_statistics
from workbench.draw.report.verification import render_verdict
from workbench.graph.ir import Tensor

_MAX_OUTPUTS = 8


def _render_values(value: Any, comparison: ArrayComparison) -> Markup:
    if not isinstance(value, np.ndarray):
        return tag("pre", repr(value)[:600])
    window = compute_window(
        value.shape,
        comparison.index or (0,) * value.ndim,
        max_columns=10,
        max_rows=6,
        max_grids=2 if value.size > 200 else 6,
    )
    picture = draw_array(
        value, window, lambda index: palette.RED if index == comparison.index else palette.BLUE
    )
    window_text = format_window(value.shape, window)
    return join_markup(
        [render_note(f"Values at {window_text}") if window_text else None, render_picture(picture)]
    )


def render_outputs(outputs: Mapping[str, Any], verification: Verification) -> Markup:
    """Render `outputs`, mismatches first. The window of a mismatched output contains its first differing element."""
    fragments = [render_error(verification.inconclusive)] if verification.inconclusive else []
    for comparison in sorted(verification.outputs, key=lambda output: output.ok)[:_MAX_OUTPUTS]:
        value = outputs[comparison.name]
        shape = format_shape(Tensor("", value.shape, value.dtype)) if isinstance(value, np.ndarray) else ""
        summary = " · ".join(filter(None, [shape, format_statistics(value)]))
        fragments.append(
            render_title(
                comparison.name,
                render_muted(summary),
                render_verdict(verification if verification.inconclusive else comparison),
            )
        )
        fragments += [] if comparison.ok else [render_error(f"{comparison}.")]
        fragments.append(_render_values(value, comparison))
    return join_markup(
        [
            *fragments,
            render_note(f"and {len(outputs) - _MAX_OUTPUTS} more") if len(outputs) > _MAX_OUTPUTS else None,
        ]
    )
