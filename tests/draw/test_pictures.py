"""Pictures and tables show the contents of their objects, and user text is escaped in all of them."""

import re
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pygraphviz
import pytest

import workbench as wb
from tests.support.markup import SPECIAL_NAMES, ParsedHtml, extract_svg_text
from workbench import draw
from workbench.draw.core.array_grid import compute_window
from workbench.draw.core.formatting import format_quantity, format_value
from workbench.draw.core.formulas import render_definition
from workbench.draw.core.markup import make_key, split_key, tag
from workbench.draw.graph.broadcast import BroadcastMapping, find_broadcast_nodes
from workbench.draw.graph.cards import render_graph_card, render_node_card
from workbench.draw.graph.changes import compute_changes
from workbench.draw.graph.diagrams import build_graph_diagram
from workbench.draw.graph.subgraph import NEIGHBORHOOD_NODE_COUNT, VisibleSubgraph, select_subgraph
from workbench.draw.report.verification import render_step_table
from workbench.draw.schedule.kernels import render_kernel_table
from workbench.measure.timing import Timing


def parse_html(markup):
    # HTMLParser concatenates its input, which `Markup` would escape.
    return ParsedHtml(str(markup))


def extract_svg_keys(svg):
    elements = ElementTree.fromstring(svg).iter()
    return [split_key(element.get("data-key")) for element in elements if element.get("data-key")]


def build_chain(names):
    b = wb.GraphBuilder("<script>")
    x = b.input(names[0], (2, 3))
    for name in names[1:]:
        x = b.relu(b.identity(x), name=name)
    return b.build(x)


@pytest.fixture(scope="module")
def result():
    return wb.optimize(wb.examples.residual_block(4, 6), budget=0)


def test_a_graph_shows_every_node_with_shapes_on_edges_and_weights_inside(result):
    svg = result.original._repr_svg_()
    assert {name for kind, name in extract_svg_keys(svg) if kind == "node"} == {
        n.name for n in result.original.nodes
    }
    assert "1×4×8×8" in extract_svg_text(svg)
    assert "W 4×4×3×3" in extract_svg_text(svg)
    assert ("tensor", "conv1.weight") not in extract_svg_keys(svg)


def test_both_edges_of_a_repeated_operand_are_drawn():
    b = wb.GraphBuilder()
    x = b.input("x", (2,))
    graph = b.build(b.add(x, x))
    assert graph._repr_svg_().count('class="wb-arrow"') == 3


def test_special_characters_are_escaped_in_svg_and_dot():
    graph = build_chain(SPECIAL_NAMES)
    svg = draw.graph_picture(graph, size=None).svg
    assert {name for _, name in extract_svg_keys(svg)} >= set(SPECIAL_NAMES)
    assert all(name in extract_svg_text(svg) for name in SPECIAL_NAMES[:-1])
    parsed = pygraphviz.AGraph(string=draw.graph_dot(graph))
    assert (len(parsed.nodes()), len(parsed.edges())) == (len(graph.nodes) + 2, len(graph.nodes) + 1)
    rendered_text = extract_svg_text(parsed.draw(format="svg", prog="dot"))
    assert all(name in rendered_text for name in SPECIAL_NAMES[:-1])


def test_special_characters_are_escaped_in_html_and_charts():
    graph = build_chain(SPECIAL_NAMES)
    result, program = wb.optimize(graph, budget=0), wb.compile(graph, "reference")
    timings = wb.Benchmark({name: Timing((1e-3,)) for name in SPECIAL_NAMES})
    assert all(name in extract_svg_text(timings._repr_svg_()) for name in SPECIAL_NAMES[:-1])
    report = draw.report_html(result, wb.verify(result), timings, program)
    for markup in (
        report,
        graph.node("<script>&lt;")._repr_html_(),
        program._repr_html_(),
        render_graph_card(graph),
    ):
        assert "script" not in parse_html(markup).tags
        assert "<script>" in parse_html(markup).text


def test_a_formula_is_typeset_from_its_stages():
    b = wb.GraphBuilder()
    y = b.formula("y[i < 8] = sum[k < 3](x[i // 2 + k - 1])", x=b.input("x", (4,)), fill=0, name="y")
    page = parse_html(render_definition(b.build(y).nodes[0].definition))
    assert page.text.startswith("y[i] = ∑k<3 x[⌊i / 2⌋ + k − 1]if 0 ≤ ⌊i / 2⌋ + k − 1 < 4")
    assert page.text.endswith("0otherwise")


def test_every_formula_of_a_transformer_is_well_formed():
    for node in wb.examples.transformer(length=4, width=8, heads=2, layers=1).nodes:
        assert len(ElementTree.fromstring(render_definition(node.definition))) == len(node.definition.stages)


def test_a_node_card_has_attributes_and_cost(result):
    node = result.original.node("conv2")
    text = parse_html(render_node_card(node, result.original)).text
    assert "pads [1, 1, 1, 1]" in text
    assert format_quantity(node.flops, "FLOP") in text


def test_opaque_nodes_and_unknown_shapes_are_drawn_as_such():
    b = wb.GraphBuilder()
    graph = b.build(b.neg(b.non_zero(b.input("x", (4,)))))
    assert "? int64" in extract_svg_text(graph._repr_svg_())
    assert all("Opaque" in parse_html(node._repr_html_()).text for node in graph.nodes)


def test_a_graph_with_no_nodes_has_a_picture_a_table_and_a_report():
    b = wb.GraphBuilder()
    graph = b.build(b.input("x", ()), b.constant([1, 2], "c"))
    assert set(extract_svg_keys(graph._repr_svg_())) == {("tensor", "x"), ("tensor", "c")}
    assert "no kernels" in wb.compile(graph, "reference")._repr_html_()
    assert "No rule applied" in draw.report_html(wb.optimize(graph, budget=0))


def test_a_large_graph_is_limited_to_a_neighborhood_with_stubs_to_hidden_nodes():
    graph = build_chain([f"t{index}" for index in range(400)])
    subgraph = select_subgraph(graph, [graph.node("t200")])
    assert len(subgraph.nodes) == NEIGHBORHOOD_NODE_COUNT
    assert {"t199", "t200", "t201"} <= subgraph.names
    stubs = [
        name for kind, name in extract_svg_keys(build_graph_diagram(subgraph).picture().svg) if kind == "go"
    ]
    assert len(stubs) == 2
    assert subgraph.names.isdisjoint(stubs)
    assert len(pygraphviz.AGraph(string=draw.graph_dot(graph)).nodes()) == len(graph.nodes) + 2


def test_total_edge_length_and_port_count_are_capped():
    b = wb.GraphBuilder()
    shared = x = b.input("shared", (2,))
    for _ in range(250):
        x = b.add(x, shared)
    graph = b.build(x, *b.split(b.concat([b.input(f"x{n}", (1,)) for n in range(200)], axis=0), outputs=200))
    subgraph = VisibleSubgraph(graph, graph.nodes)
    assert sum(tensor is shared for tensor, _ in subgraph.edges) < 60
    assert (
        sum(box.key.startswith("tensor") and not box.dotted for box in build_graph_diagram(subgraph).boxes)
        <= 80
    )


def test_changes_are_marked_and_removed_nodes_map_to_their_successors(result):
    changes = compute_changes(result)
    assert changes.before.marks["norm1"] == "removed"
    assert changes.before.marks["conv1"] == changes.after.marks["conv1"] == "changed"
    assert "relu" not in changes.before.marks
    assert changes.before.partners["norm1"] == changes.before.partners["pad"] == ["conv1"]
    assert changes.before.partners["tanh_1"] == ["tanh"]
    assert changes.before.partners["unused"] == []
    assert set(changes.after.partners["conv1"]) == {"pad", "conv1", "norm1"}
    assert result._repr_svg_().count('data-mark="removed"') == len(result.original.nodes) - len(
        result.graph.nodes
    )


def test_each_step_marks_exactly_its_removed_and_added_nodes(result):
    for number, step in enumerate(result.steps, 1):
        changes = compute_changes(result, number)
        assert set(changes.before.marks) == {node.name for node in step.removed}
        assert set(changes.after.marks) == {node.name for node in step.added}
        assert step.reason in extract_svg_text(draw.changes_picture(result, number).svg)


def test_a_long_list_of_steps_is_folded_around_the_current_one():
    steps = wb.optimize(build_chain([f"t{index}" for index in range(101)]), budget=0).steps
    page = parse_html(render_step_table(steps, current_step=50))
    assert ("data-key", make_key("step", 50)) in page.attributes
    assert "47 × remove_no_op" in page.text
    assert page.tags.count("tr") < 20


def test_displaying_a_program_profiles_it_and_lists_the_slowest_kernel_first(result):
    program = wb.compile(result.graph)
    assert "not timed" in render_kernel_table(program.kernels)
    page = parse_html(program._repr_html_())
    indices = [int(split_key(value)[1]) for name, value in page.attributes if name == "data-key"]
    times = [program.kernels[index].time for index in indices]
    assert times == sorted((kernel.time for kernel in program.kernels), reverse=True)


def test_a_benchmark_chart_has_a_bar_of_each_median():
    timings = wb.Benchmark({"slow": Timing((3e-3, 4e-3, 5e-3)), "fast": Timing((1e-3,))})
    assert [bar.get_width() for bar in draw.benchmark_figure(timings).axes[0].patches] == [4e-3, 1e-3]
    assert "4.00× as fast" in extract_svg_text(timings._repr_svg_())


def test_a_mismatch_names_its_first_element():
    graphs = []
    for op in ("Relu", "Abs"):
        b = wb.GraphBuilder()
        graphs.append(b.build(y=b.op(op, b.input("x", (2,)))))
    text = parse_html(wb.verify(*graphs, {"x": np.array([1, -2], "float32")})._repr_html_()).text
    assert "✗ mismatch" in text
    assert "y[1] is 2" in text


def test_the_report_is_complete_and_has_no_external_resources(result):
    program = wb.compile(result.graph)
    timings = wb.benchmark(result, seconds=0.02)
    report = draw.report_html(result, wb.verify(result), timings, program, list(wb.verify_steps(result)))
    page = parse_html(report)
    assert not {"script", "link", "img", "iframe"} & set(page.tags)
    assert all(value.startswith("#") for name, value in page.attributes if name.endswith(("href", "src")))
    assert not re.search(r"@import|url\((?!#)", report)
    assert page.tags.count("h2") == 5
    assert all(step.reason in page.text for step in result.steps)


@pytest.mark.parametrize(
    "shapes", [((2, 1, 3, 1), (3,), (2, 3, 1)), ((4, 1), (), (1, 5)), ((1,), (2, 1, 2), (3, 1))]
)
def test_broadcast_sources_and_strides_match_numpy(shapes):
    b = wb.GraphBuilder()
    inputs = [b.input(name, shape, "bool" if name == "c" else "int32") for name, shape in zip("cxy", shapes)]
    (node,) = find_broadcast_nodes(b.build(b.where(*inputs)))
    broadcast, output_shape = BroadcastMapping(node, {}), node.outputs[0].shape
    for coordinates in np.ndindex(output_shape):
        for operand, (shape, source) in enumerate(zip(shapes, broadcast.find_sources(coordinates))):
            addresses = np.arange(np.prod(shape, dtype=int)).reshape(shape)
            assert addresses[source] == np.broadcast_to(addresses, output_shape)[coordinates]
            assert addresses[source] == np.dot(broadcast.strides(operand), coordinates)


def test_a_window_contains_its_index_and_has_a_bounded_size():
    shape, coordinates = (7, 9, 5, 100, 100), (6, 4, 2, 57, 99)
    window = compute_window(shape, coordinates)
    assert all(
        index in axis_range and axis_range.stop <= size
        for index, axis_range, size in zip(coordinates, window, shape)
    )
    assert np.prod([len(axis_range) for axis_range in window]) <= 8 * 6 * 6


def test_quantities_and_values_are_formatted_compactly():
    assert [format_quantity(amount, "B") for amount in (0, 999, 999_999, 1.25e9)] == [
        "0 B",
        "999 B",
        "1 MB",
        "1.25 GB",
    ]
    values = [np.True_, np.float32(1234), np.float16(-0.5), -np.inf, np.nan]
    assert list(map(format_value, values)) == ["T", "1234", "−0.5", "−inf", "nan"]


def test_importing_draw_does_not_import_plotting_or_widget_libraries():
    code = "import sys, workbench.draw; print({'matplotlib', 'pygraphviz', 'ipywidgets'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_tag_escapes_text_once_and_replaces_characters_that_xml_forbids():
    markup = tag("p", tag("b", "<\x01&"), "\ud800", title='"\x00')
    element = ElementTree.fromstring(markup)
    assert (element[0].text, element[0].tail, element.get("title")) == ("<\ufffd&", "\ufffd", '"\ufffd')


def test_a_negated_read_is_not_escaped_twice_in_a_formula():
    b = wb.GraphBuilder()
    y = b.formula("y[i < 4] = -x[3 - i]", x=b.input("x", (4,)), name="y")
    page = parse_html(render_definition(b.build(y).nodes[0].definition))
    assert "<" not in page.text and "&" not in page.text
    assert page.tags.count("i") == 4
