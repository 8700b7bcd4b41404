"""Draws the iterators that a move changes as a grid of iteration points, before and after the move.

Rules do not record how points map, so two points correspond if they read the same elements."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from workbench.draw.core import palette
from workbench.draw.core.markup import Markup, join_markup, make_key, tag
from workbench.draw.core.picture import (
    Picture,
    add_title,
    draw_label,
    estimate_text_width,
    stack_horizontally,
    stack_vertically,
)
from workbench.expr.evaluate import GridEvaluator
from workbench.expr.index import Index, Iterator, count_points
from workbench.expr.printer import TextPrinter
from workbench.expr.scalar import Array
from workbench.expr.traverse import Rewriter
from workbench.rewrite.derivation.contraction import Contraction

_MAX_POINTS = 1 << 21  # the largest plane that is searched for corresponding points
_ROW_HEIGHT, _TOP_MARGIN, _GAP = 24, 52, 56
_SUBSCRIPTS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")
_COLORS = (palette.BLUE, palette.ORANGE, palette.GREEN, palette.PURPLE)
_LEGEND = {"term": "a term", "zero": "padding: always 0", "spare": "computed, but never used"}

FactorAxis = tuple[int, int]  # a factor's index, and an axis of its tensor


class IterationPoint(NamedTuple):
    coordinates: tuple[int, ...]
    reads: tuple[int, ...]  # the index that it reads on each of the plane's `axes`
    kind: str  # one of `_LEGEND`


def format_subscripts(text: str) -> str:
    """Turn the digits of a name such as `r1` into subscripts, as the formulas do."""
    return re.sub(r"(?<=[^\W\d])\d+", lambda digits: digits[0].translate(_SUBSCRIPTS), text)


def format_index_label(index: Index, contraction: Contraction) -> str:
    text = TextPrinter(contraction.iterators + contraction.over).format_index(index)
    return format_subscripts(text).replace("*", "").replace("-", "−")


def _select_values(extent: int, max_count: int) -> list[int]:
    """Return `range(extent)`, or only its two ends if it exceeds `max_count`. Boundary effects occur at the ends."""
    return list(range(extent)) if extent <= max_count else [*range(max_count - 4), *range(extent - 3, extent)]


@dataclass(frozen=True)
class IterationPlane:
    """The points of a contraction along `iterators`, with all others at 0. The last iterator is horizontal."""

    contraction: Contraction
    iterators: tuple[Iterator, ...]
    axes: Sequence[FactorAxis]

    @cached_property
    def indices(self) -> list[Index]:
        return [self.contraction.factors[factor].read.subscripts[axis] for factor, axis in self.axes]

    @cached_property
    def values(self) -> list[list[int]]:
        *row_iterators, column_iterator = self.iterators
        return [
            *(_select_values(i.extent, 8 if len(row_iterators) == 1 else 5) for i in row_iterators),
            _select_values(column_iterator.extent, 11),
        ]

    @cached_property
    def _reads_and_mask(self) -> tuple[Array, Array]:
        """The indices that each point reads, and whether it passes the guards that depend only on `iterators`."""
        fixed_iterators = {i: range(1) for i in self.contraction.used_iterators if i not in self.iterators}
        grid = GridEvaluator({i: range(i.extent) for i in self.iterators} | fixed_iterators, {})
        shape = [i.extent for i in self.iterators]

        def evaluate_index(index: Index) -> Array:
            return np.broadcast_to(grid.evaluate_index(index), shape + [1] * len(fixed_iterators)).reshape(
                shape
            )

        mask = np.ones(shape, bool)
        for factor in self.contraction.factors:
            for guard in factor.guards:
                if guard.index.iterators <= {*self.iterators}:
                    mask &= (evaluate_index(guard.index) >= 0) & (evaluate_index(guard.index) < guard.extent)
        return np.stack([evaluate_index(index) for index in self.indices], -1), mask

    def list_points(self, source: "IterationPlane | None" = None) -> list[IterationPoint]:
        """Return the points to draw. A point that has no counterpart in `source` is of kind `spare`."""
        guards = [
            guard
            for factor in self.contraction.factors
            for guard in factor.guards
            if not guard.index.iterators.isdisjoint(self.iterators)
        ]
        source_reads = None
        if source:
            all_reads, mask = source._reads_and_mask
            source_reads = all_reads[mask].T
        points = []
        for coordinates in product(*self.values):
            reads, kind = tuple(map(int, self._reads_and_mask[0][coordinates])), "term"
            if any(
                guard.is_always_false
                for guard in Rewriter(dict(zip(self.iterators, coordinates))).rewrite_guards(guards)
            ):
                kind = "zero"
            elif (
                source_reads is not None
                and not np.all([row == index for row, index in zip(source_reads, reads)], 0).any()
            ):
                kind = "spare"
            points.append(IterationPoint(coordinates, reads, kind))
        return points


def find_changed_planes(
    before: Contraction, after: Contraction
) -> tuple[IterationPlane, IterationPlane] | None:
    """Return the planes of the iterators that differ between `before` and `after`, or None if they cannot be drawn.

    If more than two differ, only the first group of iterators that share an index is used."""
    if [factor.operand for factor in before.factors] != [factor.operand for factor in after.factors]:
        return None
    pairs = {
        (factor_index, axis): pair
        for factor_index, (old, new) in enumerate(zip(before.factors, after.factors))
        for axis, pair in enumerate(zip(old.read.subscripts, new.read.subscripts))
    }
    groups: list[set[Iterator]] = []
    for old, new in pairs.values():
        changed = {i for i in old.iterators | new.iterators if old.get_stride(i) != new.get_stride(i)}
        overlapping = [other for other in groups if other & changed]
        for other in overlapping[1:]:
            groups.remove(other)
        if overlapping:
            overlapping[0].update(changed, *overlapping[1:])
        elif changed:
            groups.append(changed)
    if not groups:
        return None
    all_changed = set[Iterator]().union(*groups)
    selected = (
        all_changed
        if all(len(all_changed & contraction.used_iterators) <= 2 for contraction in (before, after))
        else groups[0]
    )
    axes = [axis for axis, (old, new) in pairs.items() if selected & (old.iterators | new.iterators)]
    planes = []
    for contraction in (before, after):
        iterators = [i for i in contraction.iterators + contraction.over if i in selected]
        if not 0 < len(iterators) <= 3 or count_points(iterators) > _MAX_POINTS:
            return None
        # The longest iterator is horizontal, unless the iterators are the rows and columns of one image.
        column_iterator = max(
            reversed(iterators),
            key=lambda i: i.extent if len(groups) == 1 or selected is not all_changed else 0,
        )
        planes.append(
            IterationPlane(
                contraction, (*(i for i in iterators if i is not column_iterator), column_iterator), axes
            )
        )
    return planes[0], planes[1]


def _render_point(kind: str, color: str, width: float) -> Markup:
    box = {"width": width, "height": _ROW_HEIGHT - 2, "rx": 3}
    if kind == "term":
        return tag("rect", fill=color, fill_opacity=0.3, stroke=color, **box)
    if kind == "spare":
        return tag("rect", fill=color, fill_opacity=0, stroke=color, stroke_dasharray="2 2", **box)
    slash = tag("path", d=f"M2 {_ROW_HEIGHT - 4}L{width - 2:.1f} 2", stroke=palette.GRAY)
    return join_markup(
        [
            tag("rect", fill=palette.GRAY, fill_opacity=0.1, stroke=palette.GRAY, stroke_opacity=0.5, **box),
            slash,
        ]
    )


class _PlaneLayout:
    """The pixel positions of one plane's points."""

    def __init__(self, plane: IterationPlane, title: str, pitch: float, offset: float) -> None:
        self.plane, self.title, self.pitch = plane, title, pitch
        *row_values, self.columns = plane.values
        self.rows = list(product(*row_values))
        self.names = ", ".join(format_subscripts(i.name) for i in plane.iterators[:-1])
        label_width = max(estimate_text_width(", ".join(map(str, row)), 10.5) for row in self.rows)
        self.offset, self.left = offset, offset + max(label_width, estimate_text_width(self.names, 12)) + 8
        self.right = max(self.get_position((*self.rows[0], self.columns[-1]))[0] + pitch, offset + 150)
        self.bottom = self.get_position((*self.rows[-1], self.columns[0]))[1] + _ROW_HEIGHT

    def get_position(self, coordinates: Sequence[int]) -> tuple[float, float]:
        column, row = self.columns.index(coordinates[-1]), self.rows.index(tuple(coordinates[:-1]))
        follows_gap = len(coordinates) == 2 and coordinates[0] != row
        return self.left + column * self.pitch + 14 * (
            coordinates[-1] != column
        ), _TOP_MARGIN + row * _ROW_HEIGHT + 10 * follows_gap

    def render_axes(self, subtitle: str) -> list[Markup]:
        muted_style = {"font_size": 10.5, "opacity": palette.MUTED_OPACITY}
        fragments = [
            tag(
                "text",
                tag("tspan", self.title, font_weight="bold"),
                subtitle,
                x=self.offset,
                y=12,
                font_size=12,
            ),
            tag(
                "text",
                f"{format_subscripts(self.plane.iterators[-1].name)} →",
                x=self.left,
                y=_TOP_MARGIN - 19,
                font_size=12,
            ),
            tag("text", self.names, x=self.left - 6, y=_TOP_MARGIN - 5, font_size=12, text_anchor="end"),
        ]
        for column, next_column in zip(self.columns, [*self.columns[1:], self.columns[-1] + 1]):
            x = self.get_position((*self.rows[0], column))[0]
            fragments.append(
                tag(
                    "text",
                    column,
                    x=x + self.pitch / 2 - 1,
                    y=_TOP_MARGIN - 5,
                    text_anchor="middle",
                    **muted_style,
                )
            )
            if next_column != column + 1:
                fragments.append(tag("text", "…", x=x + self.pitch, y=_TOP_MARGIN + 12, font_size=12))
        for row in self.rows:
            y = self.get_position((*row, self.columns[0]))[1] + 15
            fragments.append(
                tag("text", ", ".join(map(str, row)), x=self.left - 6, y=y, text_anchor="end", **muted_style)
            )
        return fragments


def _select_label_indices(old: IterationPlane, new: IterationPlane) -> list[int]:
    """Return the positions in `indices` that label the points: the changed ones of the factor that depends on the
    fewest iterators outside the plane."""
    changed = [
        position for position, pair in enumerate(zip(old.indices, new.indices)) if pair[0] is not pair[1]
    ]
    factor = old.axes[
        min(changed, key=lambda position: len(old.indices[position].iterators - {*old.iterators}))
    ][0]
    return [position for position in changed if old.axes[position][0] == factor]


def draw_iteration_points(before: Contraction, after: Contraction) -> Picture | None:
    """Draw how the points of `before` map to those of `after`. Return None if `find_changed_planes` does."""
    if not (planes := find_changed_planes(before, after)):
        return None
    old, new = planes
    label_indices, versions = _select_label_indices(old, new), (old.list_points(), new.list_points(old))

    def format_label(point: IterationPoint) -> str:
        return ",".join(str(point.reads[index]) for index in label_indices).replace("-", "−")

    def get_match_key(point: IterationPoint) -> tuple[object, ...]:
        return point.reads, point.kind == "zero"

    pitch = max(
        30, *(estimate_text_width(format_label(point), 10.5) + 8 for version in versions for point in version)
    )
    pitch = max(pitch, *(estimate_text_width(str(plane.values[-1][-1]), 10.5) + 5 for plane in planes))
    name = before.factors[old.axes[label_indices[0]][0]].operand.name
    subtitles = [
        f" {name} at "
        + ", ".join(format_index_label(plane.indices[index], plane.contraction) for index in label_indices)
        for plane in planes
    ]
    first_layout = _PlaneLayout(old, "Before:", pitch, 0)
    first_right = max(first_layout.right, estimate_text_width(f"Before:{subtitles[0]}", 12))
    layouts = first_layout, _PlaneLayout(new, "After:", pitch, first_right + _GAP)
    fragments = [
        tag("text", "→", x=first_right + _GAP / 2, y=_TOP_MARGIN + 16, font_size=20, text_anchor="middle")
    ]
    for version, (layout, points) in enumerate(zip(layouts, versions)):
        fragments += layout.render_axes(subtitles[version])
        for point in points:
            counterparts = [
                other for other in versions[1 - version] if get_match_key(other) == get_match_key(point)
            ]
            x, y = layout.get_position(point.coordinates)
            color = (
                _COLORS[point.reads[label_indices[0]] % len(_COLORS)]
                if len(label_indices) == 1
                else palette.BLUE
            )
            position_text = ", ".join(
                f"{i.name} = {index}" for i, index in zip(layout.plane.iterators, point.coordinates)
            )
            text_style = {
                "font_size": 10.5,
                "text_anchor": "middle",
                "opacity": None if point.kind == "term" else 0.6,
            }
            motion = {}
            if version and counterparts:
                start = first_layout.get_position(counterparts[0].coordinates)
                motion = {"style": f"--wb-dx:{start[0] - x:.0f}px;--wb-dy:{start[1] - y:.0f}px"}
            element = tag(
                "g",
                tag("title", f"{position_text}: {_LEGEND[point.kind]}"),
                _render_point(point.kind, color, pitch - 2),
                tag("text", format_label(point), x=pitch / 2 - 1, y=15, **text_style),
                class_="wb-cell wb-travels" if motion else "wb-cell",
                data_key=make_key("point", (version, *point.coordinates)),
                data_links=" ".join(
                    make_key("point", (1 - version, *other.coordinates)) for other in counterparts
                )
                or None,
                data_kind=point.kind,
                **motion,
            )
            fragments.append(Picture(element, 0, 0).render_at(x, y))
    width = max(layouts[1].right, layouts[1].offset + estimate_text_width(f"After:{subtitles[1]}", 12))
    grids = Picture(join_markup(fragments), width, max(layout.bottom for layout in layouts))
    kinds = [kind for kind in _LEGEND if any(point.kind == kind for version in versions for point in version)]
    swatches = [
        Picture(tag("g", _render_point(kind, palette.BLUE, 22), transform="scale(0.75)"), 17, 15)
        for kind in kinds
    ]
    legend = stack_horizontally(
        [
            stack_horizontally([swatch, draw_label(_LEGEND[kind], 11.5)], 5)
            for swatch, kind in zip(swatches, kinds)
        ],
        18,
    )
    fixed_iterators = {
        i.name for index in label_indices for i in old.indices[index].iterators if i not in old.iterators
    }
    axes = " and ".join(str(old.axes[index][1]) for index in label_indices)
    note = f"Each point shows where it reads {name} on {'axes' if label_indices[1:] else 'axis'} {axes}"
    note += (
        "".join(f", with {format_subscripts(other)} = 0" for other in sorted(fixed_iterators))
        + ". Hover to find it on the other side."
    )
    return add_title(
        stack_vertically([grids, legend], 8) if kinds != ["term"] else grids,
        "Where does each point of the iteration space go?",
        note,
    )
