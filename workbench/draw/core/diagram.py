"""Diagrams of boxes and arrows. Graphviz computes the layout and this module draws it, so user text never reaches
Graphviz's parser. Nothing here is specific to tensors: graphs, rewrites and decision trees are all diagrams."""

import json
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from workbench.draw.core import palette
from workbench.draw.core.markup import Markup, join_markup, sanitize_text, tag
from workbench.draw.core.picture import Picture, draw_label, estimate_text_width

_TITLE_FONT_SIZE, _SMALL_FONT_SIZE = 13.5, 12
_LINE_HEIGHT = 14
_POINTS_PER_INCH = 72  # Graphviz measures boxes in inches
_GRAPHVIZ_LOCK = threading.Lock()  # Graphviz has global state, and widgets call it from worker threads

Point = tuple[float, float]


@dataclass(frozen=True)
class Box:
    key: str
    title: str
    subtitle: str = ""  # follows the title, in a muted color
    lines: tuple[str, ...] = ()
    color: str = palette.GRAY
    tooltip: str = ""
    mark: str | None = None  # one of `palette.MARKS`
    rounded: bool = False
    dotted: bool = False
    stacked: bool = False  # drawn as a stack of boxes, because it represents several nodes
    fill_opacity: float = palette.FILL_OPACITY

    @cached_property
    def width(self) -> float:
        title_width = estimate_text_width(self.title, _TITLE_FONT_SIZE, bold=True)
        title_width += estimate_text_width(f"  {self.subtitle}".rstrip(), _SMALL_FONT_SIZE)
        return max([title_width, *(estimate_text_width(line, _SMALL_FONT_SIZE) for line in self.lines)]) + 22

    @property
    def height(self) -> float:
        return 23 + _LINE_HEIGHT * len(self.lines)


@dataclass(frozen=True)
class Arrow:
    tail: Box
    head: Box
    label: str = ""
    tooltip: str = ""
    weight: int = 1  # Graphviz keeps an edge with a higher weight shorter and straighter


@dataclass(frozen=True)
class Cluster:
    """An outline around boxes and nested clusters, with a clickable title."""

    key: str
    title: str
    children: Sequence["Box | Cluster"]
    tooltip: str = ""


@dataclass(frozen=True)
class Diagram:
    boxes: Sequence[Box]
    arrows: Sequence[Arrow]
    clusters: Sequence[Cluster] = ()

    @cached_property
    def _all_clusters(self) -> list[Cluster]:
        clusters = list(self.clusters)
        for cluster in clusters:
            clusters += [child for child in cluster.children if isinstance(child, Cluster)]
        return clusters

    def _format_dot(
        self, format_box: Callable[[Box], str], format_label: Callable[[str], str], settings: str
    ) -> str:
        box_indices = {id(box): index for index, box in enumerate(self.boxes)}
        lines = [f"n{index} [{format_box(box)}];" for index, box in enumerate(self.boxes)]
        cluster_indices = {id(cluster): index for index, cluster in enumerate(self._all_clusters)}

        def format_statement(child: Box | Cluster) -> str:
            if isinstance(child, Box):
                return f"n{box_indices[id(child)]};"
            name, label = f"cluster{cluster_indices[id(child)]}", format_label(child.title)
            header = f"subgraph {name} {{ labeljust=l; margin=7; label={label};"
            return " ".join([header, *map(format_statement, child.children), "}"])

        lines += map(format_statement, self.clusters)
        for index, arrow in enumerate(self.arrows):
            label_attribute = f", label={format_label(arrow.label)}" if arrow.label else ""
            attributes = f"id=e{index}, weight={arrow.weight}{label_attribute}"
            lines.append(f"n{box_indices[id(arrow.tail)]} -> n{box_indices[id(arrow.head)]} [{attributes}];")
        return "digraph {\n" + "".join(f"  {line}\n" for line in (settings, *lines)) + "}\n"

    @property
    def dot(self) -> str:
        """The diagram as DOT text, for other programs to draw."""

        def format_box(box: Box) -> str:
            text = _quote_dot_string(f"{box.title}  {box.subtitle}".strip(), *box.lines)
            return f'label={text}, color="{box.color}", fillcolor="{box.color}2e"'

        settings = 'node [shape=box, style="rounded,filled", fontname=Helvetica]; edge [fontname=Helvetica];'
        return self._format_dot(format_box, lambda text: _quote_dot_string(f" {text}"), settings)

    def picture(self) -> Picture:
        """Lay out the diagram with Graphviz and draw it."""
        if not self.boxes:
            return draw_label("empty", muted=True)
        import pygraphviz

        settings = (
            'ranksep=0.2; nodesep=0.25; node [shape=box, fixedsize=true, label=""]; edge [arrowsize=0.5];'
        )
        unlabeled_dot = self._format_dot(_format_box_placeholder, _format_label_placeholder, settings)
        with _GRAPHVIZ_LOCK:
            layout = json.loads(pygraphviz.AGraph(string=unlabeled_dot).draw(format="json0", prog="dot"))
        width, height = map(float, layout["bb"].split(",")[2:])

        def parse_point(text: str) -> Point:
            x, y = text.split(",")[-2:]
            return float(x), height - float(y)

        objects_by_name = {item["name"]: item for item in layout["objects"]}
        fragments, titles = [], []
        for index, cluster in enumerate(self._all_clusters):
            left, bottom, right, top = map(float, objects_by_name[f"cluster{index}"]["bb"].split(","))
            style = {
                "fill": palette.GRAY,
                "fill_opacity": 0.05,
                "stroke": palette.GRAY,
                "stroke_opacity": 0.6,
            }
            fragments.append(
                tag("rect", x=left, y=height - top, width=right - left, height=top - bottom, rx=6, **style)
            )
            titles.append(_render_cluster_title(cluster, (left, height - top)))
        for edge in layout.get("edges", ()):
            end, *curve = map(parse_point, edge["pos"].split())
            label_position = parse_point(edge["lp"]) if "lp" in edge else None
            fragments.append(_render_arrow(self.arrows[int(edge["id"][1:])], curve, end, label_position))
        fragments += [
            _render_box(box, parse_point(objects_by_name[f"n{index}"]["pos"]))
            for index, box in enumerate(self.boxes)
        ]
        return Picture(join_markup(fragments + titles), width, height)


def _quote_dot_string(*lines: str) -> str:
    escaped = (sanitize_text(line).replace("\\", "\\\\").replace('"', '\\"') for line in lines)
    return '"' + "\\n".join(escaped).replace("&", "&amp;") + '"'


def _format_box_placeholder(box: Box) -> str:
    return f"width={box.width / _POINTS_PER_INCH:.3f}, height={box.height / _POINTS_PER_INCH:.3f}"


def _format_label_placeholder(text: str) -> str:
    size = f'width="{estimate_text_width(text, _SMALL_FONT_SIZE) + 10:.0f}" height="12"'
    table_style = 'border="0" cellspacing="0" cellpadding="0" fixedsize="true"'
    return f"<<table {table_style} {size}><tr><td></td></tr></table>>"


def _render_text(*children: object, **attributes: object) -> Markup:
    return tag("text", *children, text_anchor="middle", **{"font_size": _SMALL_FONT_SIZE, **attributes})


def _render_arrow(arrow: Arrow, curve: Sequence[Point], end: Point, label_position: Point | None) -> Markup:
    start, *control_points = (f"{x:.1f},{y:.1f}" for x, y in curve)
    angle = math.degrees(math.atan2(end[1] - curve[-1][1], end[0] - curve[-1][0]))
    arrowhead_transform = f"translate({end[0]:.1f} {end[1]:.1f}) rotate({angle:.0f})"
    return tag(
        "g",
        tag("title", arrow.tooltip) if arrow.tooltip else None,
        tag(
            "path",
            d=f"M{start}C{' '.join(control_points)}",
            fill="none",
            stroke=palette.GRAY,
            stroke_width=1.2,
        ),
        tag("path", d="M0,0L-7,3.2V-3.2Z", transform=arrowhead_transform, fill=palette.GRAY),
        label_position
        and _render_text(
            arrow.label, x=label_position[0], y=label_position[1] + 3, opacity=palette.MUTED_OPACITY
        ),
        class_="wb-arrow",
    )


def render_badge(mark: str) -> Markup:
    """Render the symbol of `mark` in a circle centered on the origin."""
    symbol, color = palette.MARKS[mark]
    circle = tag("circle", r=7.5, fill=color)
    return join_markup(
        [circle, _render_text(symbol, y=4.5, font_size=_TITLE_FONT_SIZE, font_weight="bold", fill="#fff")]
    )


def _render_cluster_title(cluster: Cluster, corner: Point) -> Markup:
    width = estimate_text_width(cluster.title, _SMALL_FONT_SIZE) + 10
    return tag(
        "g",
        tag("title", cluster.tooltip),
        tag("rect", width=width, height=17, rx=4, fill=palette.GRAY, fill_opacity=palette.FILL_OPACITY),
        _render_text(cluster.title, x=width / 2, y=12.5),
        transform=f"translate({corner[0] + 2:.1f} {corner[1] + 2:.1f})",
        data_key=cluster.key,
    )


def _render_box(box: Box, center: Point) -> Markup:
    left, top = -box.width / 2, -box.height / 2
    outline = tag(
        "rect",
        x=left,
        y=top,
        width=box.width,
        height=box.height,
        rx=11.5 if box.rounded else 4,
        fill=box.color,
        fill_opacity=0.0 if box.rounded else box.fill_opacity,
        stroke=box.color,
        stroke_width=1.8 if box.mark else 1.1,
        stroke_dasharray="5 3" if box.mark == "removed" else "2 2" if box.dotted else None,
    )
    stack_path = f"M{left + 4:.1f},{-top:.1f}q0,3 3,3H{-left:.1f}q3,0 3,-3V{top + 7:.1f}q0,-3 -3,-3"
    title = tag("tspan", box.title, font_size=_TITLE_FONT_SIZE, font_weight="bold")
    subtitle = tag("tspan", box.subtitle, dx=6, fill_opacity=palette.MUTED_OPACITY) if box.subtitle else None
    return tag(
        "g",
        tag("title", box.tooltip) if box.tooltip else None,
        outline,
        tag("path", d=stack_path, fill="none", stroke=box.color, stroke_width=1.1) if box.stacked else None,
        _render_text(title, subtitle, y=top + 16),
        *(_render_text(line, y=top + 30 + _LINE_HEIGHT * index) for index, line in enumerate(box.lines)),
        box.mark and tag("g", render_badge(box.mark), transform=f"translate({left:.1f} {top + 3:.1f})"),
        transform=f"translate({center[0]:.1f} {center[1]:.1f})",
        data_key=box.key,
        data_mark=box.mark,
    )
