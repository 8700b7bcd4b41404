"""`diff` on pairs of models with known differences."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

import workbench as wb
from tests.support.workloads import networks
from workbench import cli
from workbench.draw.core.markup import make_key
from workbench.widgets import DiffView, explore

UNARY = ("Tanh", "Sin", "Neg", "Erf")


def anonymize_model(model, seed=0):
    """Return a copy of `model` with random names and shuffled nodes, and a map from old names to new ones."""
    model, random = onnx.ModelProto.FromString(model.SerializeToString()), np.random.default_rng(seed)
    names, graph = {"": ""}, model.graph

    def get_new_name(name):
        return names.setdefault(name, f"t{random.integers(1 << 40)}")

    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name = get_new_name(value.name)
    nodes = [graph.node[index] for index in random.permutation(len(graph.node))]
    for node in nodes:
        node.name = get_new_name(f"node {node.name}")
        node.input[:], node.output[:] = (
            list(map(get_new_name, node.input)),
            list(map(get_new_name, node.output)),
        )
    graph.ClearField("node")
    graph.ClearField("value_info")
    graph.node.extend(nodes)
    return model, names


def build_layers(count, seed=0, mutation=None, mutation_index=None):
    """Build `count` residual layers, and apply `mutation` to the layer at `mutation_index`."""
    b, random = wb.GraphBuilder("layers"), np.random.default_rng(seed)
    x = b.input("x", (4, 4))
    for index in range(count):
        layer_mutation = mutation if index == mutation_index else None
        weights, op = random.normal(0, 0.4, (4, 4)), random.choice(UNARY)
        y = b.matmul(x, weights + 0.1 * (layer_mutation == "weights"), name=f"matmul{index}")
        y = b.transpose(y, (0, 1) if layer_mutation == "attribute" else (1, 0), name=f"transpose{index}")
        if layer_mutation != "missing":
            y = b.op("Sigmoid" if layer_mutation == "operator" else str(op), y, name=f"act{index}")
        x = b.sub(*((y, x) if layer_mutation == "swapped" else (x, y)), name=f"sum{index}")
    return b.build(y=b.tanh(x))


def optimize_with_onnxruntime(model, output_directory, level="EXTENDED"):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
    options.optimized_model_filepath, options.log_severity_level = str(output_directory / "optimized.onnx"), 3
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return output_directory / "optimized.onnx"


@pytest.mark.parametrize("values", [True, False])
@pytest.mark.parametrize(
    "graph",
    [wb.examples.residual_block(4, 6), wb.examples.transformer(length=4, width=8, heads=2, layers=2)],
    ids=lambda graph: graph.name,
)
def test_names_and_node_order_are_ignored(graph, values):
    model = wb.to_onnx(graph)
    other, names = anonymize_model(model)
    difference = wb.diff(model, other, values=values)
    assert difference.blocks == ()
    assert difference.ok is (True if values else None)
    assert all(link.after.name == names[name] for name, link in difference.links.items())


@settings(max_examples=25)
@given(
    st.integers(0, 99),
    st.integers(0, 5),
    st.sampled_from(["weights", "attribute", "operator", "missing", "swapped"]),
    st.booleans(),
)
def test_one_mutation_gives_one_block_with_the_first_mismatch(seed, mutation_index, mutation, values):
    other, _ = anonymize_model(wb.to_onnx(build_layers(6, seed, mutation, mutation_index)), seed)
    difference = wb.diff(build_layers(6, seed), other, values=values)
    name = {"weights": "matmul", "attribute": "transpose", "swapped": "sum"}.get(mutation, "act") + str(
        mutation_index
    )
    (block,) = difference.blocks
    assert [node.name for node in block.before] == [name]
    assert len(block.after) == (mutation != "missing")
    if values:
        assert difference.ok is False
        assert difference.culprit is block
        assert difference.parting.before.name in (
            name,
            f"sum{mutation_index}" if mutation == "missing" else name,
        )


def test_equivalent_change_before_a_mutation_is_not_the_culprit():
    graph = wb.examples.resnet18(size=32)
    model = wb.to_onnx(wb.optimize(graph, "onnxruntime", budget=0).graph)
    (bias,) = (t for t in model.graph.initializer if t.name.startswith("layer2.1.0.conv.bias"))
    bias.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(bias) + 1, bias.name))
    difference = wb.diff(graph, anonymize_model(model)[0])
    assert difference.parting.before.name == "layer2.1.0.norm"
    assert [node.op for node in difference.culprit.before] == ["Conv", "BatchNormalization"]
    assert sum(node.op == "Relu" for node in difference.matched) == 17
    assert difference.links["layer2.0.1.norm"].comparison.ok


def test_onnxruntimes_fusions_are_blocks_and_the_rest_matches(tmp_path):
    b, random = wb.GraphBuilder("encoder"), np.random.default_rng(0)
    x = b.input("x", (1, 5, 8))
    for _ in range(3):
        y = b.add(b.matmul(x, random.normal(0, 0.3, (8, 8))), random.normal(0, 1, 8))
        y = b.mul(b.mul(y, b.add(b.erf(b.div(y, 2**0.5)), 1)), 0.5)
        y = b.sub(y, b.reduce_mean(y, axes=-1))
        y = b.div(y, b.sqrt(b.add(b.reduce_mean(b.pow(y, 2.0), axes=-1), 1e-5)))
        x = b.tanh(b.add(b.mul(y, random.normal(1, 0.1, 8)), random.normal(0, 1, 8)))
    model = wb.to_onnx(b.build(x))
    difference = wb.diff(model, anonymize_model(onnx.load(optimize_with_onnxruntime(model, tmp_path)))[0])
    fused = [node.op for block in difference.blocks for node in block.after]
    assert difference.ok
    assert difference.parting is None
    assert fused.count("LayerNormalization") == 3
    assert all(
        len(block.before) == 9 for block in difference.blocks if block.after[0].op == "LayerNormalization"
    )
    assert sum(node.op == "Tanh" for node in difference.matched) == 3
    assert all(link.comparison.ok for block in difference.blocks for link in block.results)


def test_minilm_against_onnxruntimes_copy_differs_only_in_the_fused_blocks(tmp_path):
    model = networks.download_minilm()
    difference = wb.diff(
        model, optimize_with_onnxruntime(model, tmp_path), dims=networks.MINILM_DIMS | {"sequence_length": 16}
    )
    assert difference.ok
    assert difference.parting is None
    fused = Counter((len(block.before), *(node.op for node in block.after)) for block in difference.blocks)
    assert fused == {(9, "LayerNormalization"): 13, (2, "FusedMatMul"): 6, (6, "BiasGelu"): 6}


@pytest.mark.parametrize("values", [True, False])
def test_swapped_outputs_are_a_change(values):
    def build_outputs(*names):
        b = wb.GraphBuilder()
        x = b.input("x", (3,))
        return b.build(**dict(zip(names, (b.tanh(x), b.sin(x)))))

    difference = wb.diff(build_outputs("p", "q"), build_outputs("q", "p"), values=values)
    assert not difference.ok
    assert [block.note for block in difference.blocks] == ["it computes a different output"] * 2


def test_unused_input_is_ignored():
    b = wb.GraphBuilder()
    single_input_graph = b.build(y := b.tanh(b.input("x", (3,))))
    b.input("unused", (2,), "int64")
    assert wb.diff(single_input_graph, b.build(y)).ok
    assert wb.diff(b.build(y), single_input_graph).ok


def test_tensors_in_another_layout_are_paired():
    graph = wb.examples.residual_block(4, 6)
    difference = wb.diff(graph, wb.infer_layout(graph, prefer="NHWC"))
    assert difference.ok
    assert difference.links["conv1"].reordered
    assert difference.links["conv1"].after.shape == (1, 6, 6, 4)


def test_float16_copy_is_compared_at_float16_tolerance():
    graphs = []
    for dtype in ("float32", "float16"):
        b = wb.GraphBuilder()
        graphs.append(b.build(b.tanh(b.mul(b.input("x", (64,), dtype), 1.3))))
    assert wb.diff(*graphs).ok
    assert wb.diff(*graphs, tolerance=1e-6).parting.before.name == "mul"


def test_different_input_shapes_compare_only_the_structure():
    difference = wb.diff(wb.examples.residual_block(4, 6), wb.examples.residual_block(4, 8))
    assert difference.ok is None
    assert "different inputs" in difference.verdict
    assert all(old.name == new.name for old, new in (difference.matched | difference.changed).items())
    assert len(difference.matched | difference.changed) == len(difference.before.nodes)


def test_a_missing_output_is_not_ok_and_nan_hides_nothing():
    def build_sqrt_graph(factor, has_sqrt_output=False):
        b = wb.GraphBuilder()
        y = b.reduce_sum(b.mul(root := b.sqrt(b.input("x", (9,))), factor))
        return b.build(y, *[root] * has_sqrt_output)

    assert wb.diff(build_sqrt_graph(2), build_sqrt_graph(3)).parting.before.name == "mul"
    assert (
        "different outputs" in wb.diff(build_sqrt_graph(2, has_sqrt_output=True), build_sqrt_graph(2)).verdict
    )
    assert wb.diff(build_sqrt_graph(2), build_sqrt_graph(3), {"x": np.zeros(9, "float32")}).ok
    with pytest.raises(wb.WorkbenchError, match="no input 'z'"):
        wb.diff(build_sqrt_graph(2), build_sqrt_graph(3), {"z": 0})


def test_subgraphs_are_compared_without_their_names():
    def make_if_model(prefix, op):
        def make_branch(name, op):
            result = helper.make_tensor_value_info(prefix + name, TensorProto.FLOAT, [3])
            return helper.make_graph(
                [helper.make_node(op, ["x"], [prefix + name])], prefix + name, [], [result]
            )

        node = helper.make_node(
            "If", ["c"], ["y"], then_branch=make_branch("a", op), else_branch=make_branch("b", op)
        )
        ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [3]) for name in "xy"]
        condition = helper.make_tensor_value_info("c", TensorProto.BOOL, [])
        graph = helper.make_graph([node], "g", [condition, ports[0]], ports[1:])
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)

    assert wb.diff(make_if_model("p", "Neg"), make_if_model("q", "Neg")).blocks == ()
    assert wb.diff(make_if_model("p", "Neg"), make_if_model("p", "Sigmoid")).culprit.before[0].op == "If"


def test_view_opens_at_the_mismatch_with_unchanged_nodes_folded():
    view = explore(wb.diff(build_layers(60), build_layers(60, mutation="operator", mutation_index=30)))
    assert type(view) is DiffView
    assert view.block == 1
    assert [node.op for node in view.visible_subgraphs["before"].nodes].count("unchanged") == 2
    assert len(view.visible_subgraphs["after"].nodes) == 5
    assert view.canvases["after"].lit == [make_key("node", "act30")]
    assert "first differ at &#39;act30" in view.summary.value
    assert view.select("matmul3") == ["matmul3"]
    assert "matmul3" in view.visible_subgraphs["after"].names
    assert "These nodes match" in view.details.content
    view.details.click(make_key("block", 1))
    assert "Sigmoid" in view.details.content
    assert view.error == ""


def test_command_writes_a_report_and_its_exit_status_reflects_the_outputs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    wb.save(graph := wb.examples.residual_block(4, 6), "a.onnx")
    wb.save(wb.optimize(graph, budget=0).graph, "b.onnx")
    wb.save(wb.examples.residual_block(4, 6, seed=1), "c.onnx")
    assert cli.main(["diff", "a.onnx", "b.onnx", "--report", "r.html"]) == 0
    assert "1 × Pad, Conv, BatchNormalization → Conv" in capsys.readouterr().out
    assert "<svg" in Path("r.html").read_text("utf-8")
    assert cli.main(["diff", "a.onnx", "c.onnx", "--report", "r.html"]) == 1
    assert "first differ at 'conv1'" in capsys.readouterr().err
    assert "Where do the values first differ?" in Path("r.html").read_text("utf-8")
    assert cli.main(["diff", "a.onnx", "c.onnx", "--no-values"]) == 0
    assert cli.main(["diff", "a.onnx", "b.onnx", "--report", "b.onnx"]) == 1
    assert "would overwrite the model" in capsys.readouterr().err


def test_each_file_takes_the_dims_that_it_has():
    def make_relu_model(size):
        ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [size]) for name in "xy"]
        graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "g", ports[:1], ports[1:])
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])

    assert wb.diff(make_relu_model("n"), make_relu_model(5), dims={"n": 5}).ok
    with pytest.raises(wb.WorkbenchError, match="no dimension 'm'"):
        wb.diff(make_relu_model("n"), make_relu_model(5), dims={"m": 5})
