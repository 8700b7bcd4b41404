"""Folding by scope, by repetition and by unchanged nodes; coloring by cost; and the roofline chart's selection."""

import random
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.support.workloads import networks
from tests.support.workloads.large_models import build_dense_graph
from workbench.draw.core.markup import make_key
from workbench.draw.graph.diagrams import build_graph_diagram
from workbench.draw.graph.fold_state import FoldState
from workbench.draw.graph.folds import Fold, get_members
from workbench.widgets import GraphView, ResultView


def find_fold_key(view, title):
    return make_key(
        "fold", next(node_or_fold.name for node_or_fold in view.part.nodes if node_or_fold.op == title)
    )


def test_scopes_fold_open_on_a_click_and_close_on_their_title():
    view = GraphView(wb.examples.transformer(length=4, width=8, heads=2))
    layers = [f"layer{index}" for index in range(6)]
    assert view.folds == layers
    view.canvas.click(opened := find_fold_key(view, "layer2"))
    assert "layer2.norm1" in view.part.names
    assert len(view.cut().nodes) == len(view.graph.nodes) // 6
    view.canvas.click(opened.replace("fold", "frame"))
    assert view.folds == layers
    view.search("layer4.up")
    assert view.canvas.selected == make_key("node", "layer4.up")
    assert view.canvas.selected in view.canvas.content
    view.fold_box.value = False
    assert len(view.part.nodes) == len(view.graph.nodes)
    with pytest.raises(wb.WorkbenchError, match="not folded"):
        view.open_fold("layer0")


def test_the_dense_blocks_of_densenet_are_detected_without_scope_names():
    view = GraphView(wb.load(networks.LIGHT_MODEL_DIRECTORY / "light_densenet121.onnx"))
    assert [title for title in view.folds if "×" in title] == [f"{n} × block" for n in (6, 12, 24, 16)]
    view.open_fold("12 × block")
    blocks = [node_or_fold for node_or_fold in view.part.nodes if node_or_fold.op.startswith("block")]
    assert [[node.op for node in block.members].count("Conv") for block in blocks] == [2] * 12


@settings(max_examples=12)
@given(st.integers(0, 999), st.integers(20, 700), st.booleans(), st.booleans())
def test_any_fold_state_contains_each_node_once_in_topological_order(seed, node_count, scoped, marked):
    rng, b = random.Random(seed), wb.GraphBuilder()
    tensors, scope = [b.input("x", (2,))], ""
    for index in range(node_count):
        if scoped and rng.random() < 0.2:  # scopes recur, as when a module is called twice
            scope = "".join(rng.choice("abc") + "/" for _ in range(rng.randint(0, 3)))
        operands = [rng.choice([*tensors[-4:], 1.5]) for _ in range(2)]
        tensors.append(b.op(rng.choice(["Add", "Mul"]), *operands, name=f"{scope}n{index}"))
    graph = b.build(tensors[-1])
    fold_state = FoldState(
        graph, {rng.choice(graph.nodes).name: "changed" for _ in range(5)} if marked else None
    )
    for _ in range(8):
        fold_state.reveal_node(
            requested := rng.choice(fold_state.list_visible_nodes() + list(graph.nodes[:: node_count // 9]))
        )
        visible, produced = fold_state.list_visible_nodes(), set(graph.inputs)
        assert isinstance(requested, Fold) or requested in visible
        assert sorted(node.name for node_or_fold in visible for node in get_members(node_or_fold)) == sorted(
            n.name for n in graph.nodes
        )
        for node_or_fold in visible:
            assert all(tensor.is_constant or tensor in produced for tensor in node_or_fold.operands)
            produced.update(node_or_fold.outputs)
    assert (
        build_graph_diagram(fold_state.build_subgraph()).picture().body.count('data-key="frame')
        == len(fold_state.open_folds) - 1
    )


@pytest.mark.parametrize("repeating", [False, True])
def test_the_number_of_visible_nodes_is_bounded_as_folds_open(repeating):
    view = GraphView(build_dense_graph(5000, repeating=repeating))
    for node in view.graph.nodes[::700]:
        view.select(node.name)
        assert node.name in view.part.names
        assert len(view.part.nodes) <= 110
    assert len(view._repr_mimebundle_()["image/svg+xml"]) < 200_000


def test_a_result_folds_unchanged_nodes_and_opens_both_versions_together():
    graph = build_dense_graph(400)
    name = [node.name for node in graph.nodes if node.op == "Identity"][30]
    view = ResultView(wb.apply(graph, "remove_no_op", at=name))
    before = view.visible_subgraphs["before"]
    assert name in before.names
    assert before.nodes[0].op == before.nodes[-1].op == "unchanged"
    while isinstance(first := view.visible_subgraphs["before"].nodes[0], Fold):
        view.canvases["before"].click(make_key("fold", first.name))
    assert first.name in view.visible_subgraphs["after"].names


def test_colors_follow_the_costs_and_the_chart_shares_the_selection():
    b = wb.GraphBuilder()
    product = b.matmul(b.input("x", (64, 64)), np.ones((64, 64)), name="product")
    view = GraphView(b.build(b.relu(b.tile(product, (50, 1), name="tile"), name="relu")))

    def find_most_opaque_node():
        opacities = re.findall(
            r'data-key="node:(\w+)".*?fill-opacity="([\d.]+)"', view.canvas.content, re.DOTALL
        )
        return max(opacities, key=lambda entry: float(entry[1]))[0]

    view.color_dropdown.value = "flops"
    assert find_most_opaque_node() == "product"
    assert "524 kFLOP" in view.canvas.content
    view.color_dropdown.value = "bytes"
    assert find_most_opaque_node() == "relu"
    assert re.search(r'<circle[^>]*data-key="node:product"', view.details.content)
    view.details.click(make_key("node", "product"))
    assert view.canvas.selected == view.details.selected == make_key("node", "product")
    view.color_dropdown.value = "time"
    assert view.costs.compute_cost(view.selected) > 0
    assert "measured" in view.details.content
    view.color_dropdown.value = "kind"
    assert "<circle" not in view.details.content
    assert view.error == ""


def test_a_graph_that_cannot_be_timed_keeps_its_colors():
    view = GraphView(wb.examples.residual_block(4, 6), colour="flops", inputs={})
    view.color_dropdown.value = "time"
    assert "Missing input" in view.error
    assert view.color_dropdown.value == view.costs.measure == "flops"
