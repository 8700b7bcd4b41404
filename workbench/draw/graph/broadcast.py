"""Shows which input elements each output element of an elementwise node reads.

The mapping is derived from the node's stage: a broadcast axis is an axis with stride 0."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product

from workbench.draw.core import palette
from workbench.draw.core.array_grid import (
    ArrayWindow,
    ElementIndex,
    compute_window,
    draw_array,
    format_index,
    format_window,
)
from workbench.draw.core.formatting import format_shape, format_value, truncate_start
from workbench.draw.core.markup import (
    Markup,
    join_markup,
    make_key,
    render_chip,
    render_muted,
    render_number,
    render_row,
    render_table,
    tag,
)
from workbench.draw.core.picture import Picture, add_title, draw_label, stack_vertically, wrap_pictures
from workbench.draw.graph.diagrams import get_node_kind
from workbench.expr.index import Index, linearize_indices
from workbench.expr.scalar import Array, Read
from workbench.expr.stage import Stage
from workbench.expr.traverse import find_reads
from workbench.graph.ir import Graph, Node, Tensor

OUTPUT_OPERAND = -1  # the operand index that denotes the output


def can_broadcast(node: Node) -> bool:
    has_several_inputs = (
        get_node_kind(node) == "elementwise" and len(node.inputs) > 1 and node.op != "CastLike"
    )
    return (has_several_inputs or (node.op == "Expand" and not node.is_opaque)) and node.outputs[0].size > 0


def find_broadcast_nodes(graph: Graph) -> list[Node]:
    """Return the nodes that broadcast an operand. Those that broadcast only scalars come last."""
    sizes = {
        node: [tensor.size for tensor in node.operands if tensor.size < node.outputs[0].size]
        for node in filter(can_broadcast, graph.nodes)
    }
    return sorted((node for node in sizes if sizes[node]), key=lambda node: max(sizes[node]) == 1)


def make_element_key(operand: int, coordinates: ElementIndex) -> str:
    return make_key("cell", "_".join(map(str, (operand, *coordinates))))


def parse_element_key(name: str) -> tuple[int, ElementIndex]:
    operand, *coordinates = map(int, name.split("_"))
    return operand, tuple(coordinates)


@dataclass(frozen=True)
class BroadcastMapping:
    node: Node
    values: Mapping[str, Array]  # by tensor name

    @cached_property
    def stage(self) -> Stage:
        assert self.node.definition is not None
        return self.node.definition.stages[0]

    @cached_property
    def operands(self) -> Sequence[tuple[Tensor, Read]]:
        assert self.node.definition is not None
        reads = {read.operand: read for read in find_reads(self.stage.body)}
        pairs = zip(self.node.inputs, self.node.definition.inputs)
        return [(tensor, reads[operand]) for tensor, operand in pairs if tensor and operand in reads]

    @property
    def output(self) -> Tensor:
        return self.node.outputs[0]

    def _evaluate_index(self, index: Index, coordinates: ElementIndex) -> int:
        return index.offset + sum(
            (index.get_stride(axis) or 0) * coordinate
            for axis, coordinate in zip(self.stage.iterators, coordinates)
        )

    def find_sources(self, coordinates: ElementIndex) -> list[ElementIndex]:
        """Return the coordinates in each operand that the output element at `coordinates` reads."""
        return [
            tuple(self._evaluate_index(index, coordinates) for index in read.subscripts)
            for _, read in self.operands
        ]

    def strides(self, operand: int) -> list[int]:
        """Return the stride of `operand` along each output axis, in elements."""
        read = self.operands[operand][1]
        return [
            linearize_indices(read.subscripts, read.operand.shape).get_stride(axis) or 0
            for axis in self.stage.iterators
        ]

    def compute_window(self, coordinates: ElementIndex) -> ArrayWindow:
        shape = self.stage.output.shape
        return compute_window(shape, coordinates, *((8, 6, 6) if self.output.size <= 96 else (5, 4, 2)))

    def find_readers(self, window: ArrayWindow) -> dict[tuple[int, ElementIndex], list[ElementIndex]]:
        """Map each (operand, coordinates) pair to the output elements in `window` that read it."""
        readers = defaultdict(list)
        for coordinates in product(*window):
            for source in enumerate(self.find_sources(coordinates)):
                readers[source].append(coordinates)
        return readers

    def find_selected_operand(self, coordinates: ElementIndex) -> int | None:
        """Return the operand that a Where selects at `coordinates`, or None for another operator."""
        if self.node.op != "Where":
            return None
        return 1 if self.values[self.operands[0][0].name][self.find_sources(coordinates)[0]] else 2

    def get_color(self, operand: int | None) -> str:
        return palette.GREEN if operand is None else palette.SERIES[operand % len(palette.SERIES)]

    def format_element(self, operand: int, coordinates: ElementIndex) -> str:
        """Format an element as in `x[1, 0, 2] = 5`."""
        name = (self.output if operand == OUTPUT_OPERAND else self.operands[operand][0]).name
        return f"{truncate_start(name, 24)}{format_index(coordinates)} = {format_value(self.values[name][coordinates])}"


def draw_broadcast(broadcast: BroadcastMapping, coordinates: ElementIndex, width: float = 920) -> Picture:
    """Draw the operands and the output around `coordinates`. Each element links to its sources or its readers."""
    window = broadcast.compute_window(coordinates)
    readers = broadcast.find_readers(window)

    def get_attributes(operand: int, element: ElementIndex) -> dict[str, object]:
        if operand == OUTPUT_OPERAND:
            links = [make_element_key(*source) for source in enumerate(broadcast.find_sources(element))]
        else:
            links = [make_element_key(OUTPUT_OPERAND, reader) for reader in readers[operand, element]]
        return {
            "data_key": make_element_key(operand, element),
            "data_links": " ".join(links),
            "tooltip": broadcast.format_element(operand, element),
        }

    def draw_panel(operand: int, tensor: Tensor, tensor_window: ArrayWindow) -> Picture:
        def get_color(element: ElementIndex) -> str:
            return broadcast.get_color(
                broadcast.find_selected_operand(element) if operand == OUTPUT_OPERAND else operand
            )

        grid = draw_array(
            broadcast.values[tensor.name], tensor_window, get_color, partial(get_attributes, operand)
        )
        name = truncate_start(tensor.name, 24) + format_window(tensor.operand.shape, tensor_window)
        captions = [
            draw_label(f"→ {name}" if operand == OUTPUT_OPERAND else name, 13, bold=True),
            draw_label(format_shape(tensor), 11, muted=True),
        ]
        return stack_vertically([stack_vertically(captions, 0), grid], 4)

    corners = [
        broadcast.find_sources(tuple(tensor_window[end] for tensor_window in window)) for end in (0, -1)
    ]
    panels = [
        draw_panel(operand, tensor, tuple(range(low, high + 1) for low, high in zip(first, last)))
        for operand, ((tensor, _), first, last) in enumerate(zip(broadcast.operands, *corners))
    ]
    return wrap_pictures([*panels, draw_panel(OUTPUT_OPERAND, broadcast.output, window)], width, 28)


def draw_titled_broadcast(broadcast: BroadcastMapping, coordinates: ElementIndex) -> Picture:
    """Draw the broadcast with a title and the sources of `coordinates`, for static output."""
    terms = ", ".join(
        broadcast.format_element(*source) for source in enumerate(broadcast.find_sources(coordinates))
    )
    title = f"Which elements does each output of {broadcast.node.op} read?"
    return add_title(
        draw_broadcast(broadcast, coordinates),
        title,
        f"{broadcast.format_element(OUTPUT_OPERAND, coordinates)} reads {terms}",
    )


def render_stride_table(broadcast: BroadcastMapping, coordinates: ElementIndex) -> Markup:
    """Render each operand's right-aligned shape and strides, and its element that `coordinates` reads."""
    shape, rows = broadcast.stage.output.shape, []
    digit_count = len(str(broadcast.output.size))
    for operand, ((tensor, read), source) in enumerate(
        zip(broadcast.operands, broadcast.find_sources(coordinates))
    ):
        sizes = ["·"] * (len(shape) - read.operand.rank) + list(map(str, read.operand.shape))
        strides = broadcast.strides(operand)
        broadcast_flags = [stride == 0 and size > 1 for stride, size in zip(strides, shape)]
        selected_note = (
            render_muted(" taken") if broadcast.find_selected_operand(coordinates) == operand else None
        )
        name = render_chip(truncate_start(tensor.name, 24), broadcast.get_color(operand))
        element = join_markup([broadcast.format_element(operand, source), selected_note])
        rows.append(
            render_row(
                [
                    name,
                    _render_axes(sizes, broadcast_flags, digit_count),
                    _render_axes(strides, broadcast_flags, digit_count),
                    element,
                ]
            )
        )
    result = tag("b", broadcast.format_element(OUTPUT_OPERAND, coordinates))
    rows.append(
        render_row(
            [
                truncate_start(broadcast.output.name, 24),
                _render_axes(shape, [False] * len(shape), digit_count),
                "",
                result,
            ]
        )
    )
    return render_table(
        [
            "tensor",
            render_number("shape"),
            render_number("strides (0: broadcast)"),
            "this output element reads",
        ],
        rows,
    )


def _render_axes(entries: Sequence[object], broadcast_flags: Sequence[bool], digit_count: int) -> Markup:
    spans = (
        tag("span", entry, class_="wb-differs" if is_broadcast else None)
        for entry, is_broadcast in zip(entries, broadcast_flags)
    )
    return tag("div", *spans, class_="wb-axes", style=f"--wb-digits:{digit_count + 1}ch")
