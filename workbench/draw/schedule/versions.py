"""Charts the speed of each version of a nest beside that of the automatic schedule and the machine's peak.

It is redrawn after each primitive and its rows can be clicked, so it is written as SVG directly."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from workbench.draw.core import palette
from workbench.draw.core.formatting import format_quantity, truncate_end
from workbench.draw.core.markup import Markup, join_markup, tag
from workbench.draw.core.picture import Picture
from workbench.measure.hardware import PeakRate
from workbench.measure.nest_benchmark import NestMeasurement
from workbench.measure.timing import Timing, format_duration

_LABEL_WIDTH, _PLOT_WIDTH, _WIDTH, _ROW_HEIGHT, _FONT_SIZE = 178, 170, 530, 21, 12


class VersionRow(NamedTuple):
    key: str | None
    label: str
    measurement: NestMeasurement | None
    status: str = ""  # shown if there is no measurement


def _draw_text(text: str, left: float, **attributes: object) -> Markup:
    return tag("text", text, x=left, y=15, font_size=_FONT_SIZE, **attributes)


def _draw_bar(timing: Timing, scale: float, color: str) -> Markup:
    """`scale` divided by a time is a length in pixels. The whisker spans the quartiles."""
    length, first, third = (scale / seconds for seconds in (timing.median, *timing.quartiles))
    bar = tag("rect", x=_LABEL_WIDTH, y=4, width=max(length, 1.0), height=_ROW_HEIGHT - 8, fill=color)
    path = f"M{_LABEL_WIDTH + third:.1f} {_ROW_HEIGHT / 2}h{first - third:.1f}"
    time = _draw_text(format_duration(timing.median), _LABEL_WIDTH + _PLOT_WIDTH + 54, text_anchor="end")
    return join_markup([bar, tag("path", d=path, stroke="currentColor"), time])


def _draw_result(row: VersionRow, scale: float) -> Markup:
    if (measurement := row.measurement) is None:
        return _draw_text(row.status, _LABEL_WIDTH + 4, opacity=palette.MUTED_OPACITY)
    check = measurement.verification
    symbol, verdict = (
        ("✗", "mismatch") if check.mismatch else ("✓" if check.ok else "?", measurement.comparison)
    )
    bar = _draw_bar(measurement.timing, scale, palette.RED if check.mismatch else palette.BLUE)
    caption = _draw_text(verdict + " *" * bool(measurement.absorbed), _LABEL_WIDTH + _PLOT_WIDTH + 82)
    return join_markup([bar, _draw_text(symbol, _LABEL_WIDTH + _PLOT_WIDTH + 66), caption])


def pool_automatic_timings(rows: Sequence[VersionRow]) -> Timing | None:
    samples = tuple(chain(*(row.measurement.automatic.samples for row in rows if row.measurement)))
    return Timing(samples) if samples else None


def draw_versions(rows: Sequence[VersionRow], flops: int, peak: PeakRate | None) -> Picture:
    """Draw a bar for the speed of each row. `flops` is the work of one run, which relates `peak` to a time."""
    automatic = pool_automatic_timings(rows)
    peak = peak if flops and automatic else None
    timings = [*(row.measurement.timing for row in rows if row.measurement), *filter(None, [automatic])]
    times = [*(timing.quartiles[0] for timing in timings), *([flops / peak.flops] if peak else [])]
    scale, top = _PLOT_WIDTH * min(times, default=1), _ROW_HEIGHT * bool(automatic)
    contents = [(row, _draw_result(row, scale)) for row in rows]
    if automatic:
        contents.insert(
            0, (VersionRow(None, "automatic schedule", None), _draw_bar(automatic, scale, palette.GRAY))
        )
    fragments = []
    for index, (row, content) in enumerate(contents):
        tooltip = row.label
        if measurement := row.measurement:
            tooltip += (
                f"\n{measurement.verification!r}\nAutomatic, in the same rounds: {measurement.automatic!r}"
            )
        background = tag("rect", width=_WIDTH, height=_ROW_HEIGHT, rx=3, fill="none", class_="wb-row")
        label = _draw_text(truncate_end(row.label, 29), 4)
        position = f"translate(0 {top + index * _ROW_HEIGHT})"
        fragments.append(
            tag("g", tag("title", tooltip), background, label, content, transform=position, data_key=row.key)
        )
    height = top + len(contents) * _ROW_HEIGHT
    if automatic:
        left = _LABEL_WIDTH + _PLOT_WIDTH + 82.0
        fragments.append(_draw_text("vs. automatic", left, opacity=palette.MUTED_OPACITY))
    if peak:
        left = _LABEL_WIDTH + scale * peak.flops / flops
        caption = f"float32 peak, {format_quantity(peak.flops, 'FLOP/s')}, {peak.basis}"
        fragments += [
            tag(
                "path",
                d=f"M{left:.1f} 4V{height}",
                stroke=palette.ORANGE,
                stroke_width=1.5,
                stroke_dasharray="4 3",
            ),
            _draw_text(caption, left - 6, text_anchor="end", opacity=palette.MUTED_OPACITY),
        ]
    return Picture(join_markup(fragments), _WIDTH, height)


def describe_speed(measurement: NestMeasurement, flops: int, peak: PeakRate | None) -> str:
    """Return a sentence on the time and rate of one version."""
    text, rate = format_duration(measurement.timing.median), flops / measurement.timing.median
    if flops:
        text += f", {format_quantity(rate, 'FLOP/s')}" + (
            f", {rate / peak.flops:.0%} of the peak" if peak else ""
        )
    return text + (
        f". * Includes computing {', '.join(measurement.absorbed)}." if measurement.absorbed else ""
    )
