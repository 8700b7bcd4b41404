"""The roofline chart of the CPU benchmark."""

from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure


class RooflinePoint(NamedTuple):
    name: str
    flops: int  # of the original graph
    byte_count: int  # of its inputs, weights and outputs
    seconds: float
    peer_seconds: float  # of the faster peer


def plot_roofline(points, peak, bandwidth):
    points = sorted((p for p in points if p.flops > p.byte_count / 4), key=lambda p: p.flops / p.byte_count)
    figure = Figure((10.5, 5), layout="constrained")
    axes = figure.subplots()
    intensities = np.geomspace(1, 300, 200)
    axes.loglog(
        intensities, np.minimum(intensities * bandwidth, peak) / 1e9, color="#555555", label="measured roof"
    )
    label_x = 0.0
    for number, point in enumerate(points, 1):
        x, rates = (
            point.flops / point.byte_count,
            [point.flops / t / 1e9 for t in (point.peer_seconds, point.seconds)],
        )
        axes.plot([x, x], rates, color="#999999", zorder=1)
        axes.plot(x, rates[0], "s", color="#e69f00", ms=5, label="faster peer" if number == 1 else None)
        axes.plot(x, rates[1], "o", color="#0072b2", label="workbench" if number == 1 else None)
        label_x = max(x, label_x * 1.17)  # keeps the labels, which share one row, from overlapping
        leader = {"arrowstyle": "-", "color": "#cccccc", "lw": 0.7}
        label_options = {
            "xytext": (label_x, 0.97),
            "textcoords": ("data", "axes fraction"),
            "arrowprops": leader,
        }
        axes.annotate(number, (x, rates[1]), ha="center", fontsize=8, zorder=0, **label_options)
    axes.set_ylim(top=2 * axes.get_ylim()[1])
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    legend_text = "\n".join(f"{number:>2}  {point.name}" for number, point in enumerate(points, 1))
    axes.text(1.02, 1, legend_text, transform=axes.transAxes, va="top", fontsize=9, linespacing=1.5)
    axes.set(
        xlabel="FLOPs per byte of inputs, weights and outputs",
        ylabel="GFLOP/s, counted on the original graph",
    )
    axes.set_title(
        "How near the machine's limits does each case run?\nAbove the roof: fewer multiplications, or data in cache"
    )
    axes.legend(loc="lower right", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    return figure
