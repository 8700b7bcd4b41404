"""Models of old opsets keep their semantics, and are saved in an opset in which their opaque nodes are valid."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import workbench as wb
from tests.support.onnx_models import (
    IMAGE_INPUTS,
    check_round_trip,
    make_branch,
    make_typed_model,
)
from tests.support.oracle import (
    assert_outputs_close,
    check_model,
    make_int64_array,
    make_onnx_model,
    make_onnx_node,
    make_random_array,
    run_onnxruntime,
)

SCALES = {"s": np.array([1, 1, 2, 3], "float32")}
OLD_NODES = [
    (7, make_onnx_node("Softmax", ["x"], ["y"]), {}),
    (11, make_onnx_node("LogSoftmax", ["x"], ["y"], axis=-2), {}),
    (7, make_onnx_node("Clip", ["x"], ["y"], min=-0.5), {}),
    (10, make_onnx_node("Pad", ["x"], ["y"], pads=[0, 0, 1, 2, 0, 0, 0, 1], value=2.0), {}),
    (9, make_onnx_node("Slice", ["x"], ["y"], starts=[1], ends=[-1], axes=[3]), {}),
    (
        10,
        make_onnx_node("Slice", ["x", "s", "e", "a", "s"], ["y"]),
        {"s": make_int64_array(-2), "e": make_int64_array(0), "a": make_int64_array(3)},
    ),
    (9, make_onnx_node("Dropout", ["x"], ["y", "mask"], ratio=0.4), {}),
    (7, make_onnx_node("Split", ["x"], ["y", "z"], axis=3, split=[3, 4]), {}),
    (13, make_onnx_node("Split", ["x"], ["y", "z"], axis=1), {}),
    (11, make_onnx_node("Squeeze", ["x"], ["y"], axes=[-4]), {}),
    (8, make_onnx_node("Unsqueeze", ["x"], ["y"], axes=[0, 3]), {}),
    (12, make_onnx_node("ReduceSum", ["x"], ["y"], axes=[1]), {}),
    (17, make_onnx_node("ReduceMax", ["x"], ["y"], axes=[-1], keepdims=0), {}),
    (
        8,
        make_onnx_node("BatchNormalization", ["x", "c", "c", "c", "c"], ["y"], spatial=1),
        {"c": np.float32([1, 2])},
    ),
    (7, make_onnx_node("Upsample", ["x"], ["y"], scales=[1.0, 1.0, 1.5, 3.0]), {}),
    (9, make_onnx_node("Upsample", ["x", "s"], ["y"], mode="linear"), {"s": np.float32([1, 1, 2, 1.5])}),
    (10, make_onnx_node("Resize", ["x", "s"], ["y"]), {"s": np.float32([1, 1, 0.5, 1.5])}),
    (
        11,
        make_onnx_node("Resize", ["x", "r", "r", "s"], ["y"]),
        {"r": np.float32([]), "s": make_int64_array(1, 2, 3, 9)},
    ),
]


@pytest.mark.parametrize(
    ("opset", "nodes", "constants"),
    [
        (7, [make_onnx_node("Softmax", ["x"], ["y"])], {}),
        (11, [make_onnx_node("LogSoftmax", ["x"], ["y"], axis=2)], {}),
        (13, [make_onnx_node("Softmax", ["x"], ["y"], axis=1)], {}),
        (7, [make_onnx_node("Clip", ["x"], ["y"], min=-0.5, max=0.25)], {}),
        (7, [make_onnx_node("Pad", ["x"], ["y"], pads=[0, 0, 1, 2, 0, 0, 0, 1], value=2.0)], {}),
        (9, [make_onnx_node("Slice", ["x"], ["y"], starts=[1], ends=[-1], axes=[3])], {}),
        (9, [make_onnx_node("Dropout", ["x"], ["y", "mask"], ratio=0.4)], {}),
        (11, [make_onnx_node("Split", ["x"], ["y", "z"], axis=1)], {}),
        (
            11,
            [
                make_onnx_node("ReduceSum", ["x"], ["t"], axes=[1]),
                make_onnx_node("Squeeze", ["t"], ["y"], axes=[1]),
            ],
            {},
        ),
        (17, [make_onnx_node("ReduceMean", ["x"], ["y"], axes=[-1], keepdims=0)], {}),
        (7, [make_onnx_node("Upsample", ["x"], ["y"], scales=[1.0, 1.0, 2.0, 3.0])], {}),
        *(
            (9, [make_onnx_node("Upsample", ["x", "s"], ["y"], mode=mode)], SCALES)
            for mode in ("nearest", "linear")
        ),
        *(
            (10, [make_onnx_node("Resize", ["x", "s"], ["y"], mode=mode)], SCALES)
            for mode in ("nearest", "linear")
        ),
        (10, [make_onnx_node("Resize", ["x", "s"], ["y"])], {"s": np.array([1, 1, 0.6, 0.7], "float32")}),
        (11, [make_onnx_node("Resize", ["x", "r", "s"], ["y"])], SCALES | {"r": np.zeros(0, "float32")}),
        (23, [make_onnx_node("Transpose", ["x"], ["y"])], {}),
    ],
)
def test_operator_keeps_the_semantics_of_its_opset(opset, nodes, constants):
    check_model(make_onnx_model(nodes, IMAGE_INPUTS, constants, opset=opset), IMAGE_INPUTS)


@pytest.mark.parametrize(
    ("node", "compute"),
    [
        (make_onnx_node("Add", ["x", "c"], ["y"], broadcast=1), lambda x, c: x + c),
        (make_onnx_node("Sub", ["x", "c"], ["y"], broadcast=1, axis=0), lambda x, c: x - c[:, None, None]),
        (make_onnx_node("Mul", ["x", "c"], ["y"], broadcast=1, axis=1), lambda x, c: x * c[:, None]),
        (make_onnx_node("PRelu", ["x", "c"], ["y"]), lambda x, c: np.where(x < 0, x * c[:, None], x)),
    ],
)
def test_broadcasting_before_opset_7(node, compute):
    inputs, constants = {"x": make_random_array(3, 3, 3)}, {"c": make_random_array(3, seed=1)}
    graph = wb.load(make_onnx_model([node], inputs, constants, opset=6))
    for outputs in (wb.run(graph, inputs), run_onnxruntime(wb.to_onnx(graph), inputs)):
        assert_outputs_close(outputs, {"y": compute(inputs["x"], constants["c"])})


def test_old_clip_on_float16():
    inputs = {"x": make_random_array(9, dtype="float16") * 9}
    check_model(
        make_onnx_model([make_onnx_node("Clip", ["x"], ["y"], min=0.0, max=6.0)], inputs, opset=9),
        inputs,
        tolerance=0,
    )


@pytest.mark.parametrize(("opset", "node", "constants"), OLD_NODES)
def test_defined_node_is_saved_in_the_opset_of_an_opaque_one(opset, node, constants):
    pool = make_onnx_node("LpPool", ["x"], ["pooled"], kernel_shape=[2, 2])
    graph, saved = check_round_trip(
        make_typed_model([node, pool], IMAGE_INPUTS, constants, ("y", "pooled"), opset), IMAGE_INPUTS
    )
    assert [n.op for n in graph.nodes if n.is_opaque] == ["LpPool"]
    assert saved.opset_import[0].version == opset


def test_old_softmax_over_the_last_axis_is_one_node():
    graph = wb.load(
        make_onnx_model(
            [make_onnx_node("Softmax", ["x"], ["y"], axis=3, name="attention")], IMAGE_INPUTS, opset=11
        )
    )
    assert [(n.op, n.name) for n in graph.nodes] == [("Softmax", "attention")]


@pytest.mark.parametrize("opset", [7, 8, 9])
def test_local_function_is_saved_beside_a_removed_operator(opset):
    nodes = [
        make_onnx_node("ImageScaler", ["x"], ["scaled"], scale=0.5, bias=[1.0, 2.0]),
        make_onnx_node("Pad", ["scaled"], ["padded"], pads=[0, 0, 1, 0, 0, 0, 0, 1]),
        make_onnx_node("Transpose", ["padded"], ["transposed"], perm=[0, 3, 1, 2]),
        make_onnx_node("Reshape", ["transposed", "shape"], ["y"]),
    ]
    _, saved = check_round_trip(
        make_typed_model(nodes, IMAGE_INPUTS, {"shape": make_int64_array(4, -1)}, opset=opset), IMAGE_INPUTS
    )
    assert saved.functions and saved.graph.node[0].op_type == "ImageScaler"


@pytest.mark.parametrize("opset", [7, 9, 11, 13])
@pytest.mark.parametrize(
    "text",
    [
        "y[c, i < 3] = sum[r < 5, k < 3](x[0, c, r, 2 * i + k])",
        "y[c, i < 7] = max[r < 5](x[0, c, r, 6 - i]) * 2",
        "y[i, j] = sum[c, k](x[0, c, i, k] * x[0, c, j, k])",
    ],
)
def test_formula_is_saved_beside_an_old_opaque_node(opset, text):
    graph = wb.load(
        make_onnx_model(
            [make_onnx_node("Hardmax", ["x"], ["hard"])], IMAGE_INPUTS, outputs=["hard"], opset=opset
        )
    )
    b = wb.GraphBuilder()
    formula = b.build(y=b.formula(text, x=b.input("x", (1, 2, 5, 7))))
    added = [n.replace_inputs({formula.inputs[0]: graph.inputs[0]}) for n in formula.nodes]
    combined = graph.extract_subgraph([*graph.nodes, *added], graph.outputs + formula.outputs)
    saved = wb.to_onnx(combined)
    onnx.checker.check_model(saved, full_check=True)
    assert_outputs_close(run_onnxruntime(saved, IMAGE_INPUTS), wb.run(combined, IMAGE_INPUTS, "reference"))


@pytest.mark.parametrize(
    ("opset", "node", "extra_inputs"),
    [
        (9, make_onnx_node("Hardmax", ["x"], ["y"]), {}),
        (8, make_onnx_node("ImageScaler", ["x"], ["y"], scale=0.5, bias=[1.0, 2.0]), {}),
        (8, make_onnx_node("Affine", ["x"], ["y"], alpha=0.5, beta=2.0), {}),
        (9, make_onnx_node("TopK", ["x"], ["y", "indices"], k=2), {}),
        (9, make_onnx_node("Scatter", ["x", "i", "x"], ["y"], axis=3), {"i": np.argsort(IMAGE_INPUTS["x"])}),
        (10, make_onnx_node("Resize", ["x", "s"], ["y"]), {"s": np.float32([1, 1, 0.7, 1.5])}),
        (
            10,
            make_onnx_node("RoiAlign", ["x", "r", "i"], ["y"]),
            {"r": np.float32([[1, 1, 4, 3]]), "i": make_int64_array(0)},
        ),
        (
            16,
            make_onnx_node("GridSample", ["x", "g"], ["y"], mode="bicubic"),
            {"g": make_random_array(1, 3, 3, 2)},
        ),
        (17, make_onnx_node("DFT", ["s"], ["y"]), {"s": make_random_array(1, 4, 3, 1)}),
        (
            9,
            make_onnx_node(
                "If",
                ["c"],
                ["y"],
                then_branch=make_branch(
                    make_onnx_node("Neg", ["x"], ["t"]),
                    make_onnx_node("Clip", ["t"], ["u"], max=0.5),
                    make_onnx_node("Softmax", ["u"], ["r"]),
                ),
                else_branch=make_branch(make_onnx_node("Neg", ["x"], ["r"])),
            ),
            {"c": np.array(True)},
        ),
    ],
)
def test_opaque_node_is_upgraded_if_another_needs_a_later_opset(opset, node, extra_inputs):
    inputs = IMAGE_INPUTS | extra_inputs
    proto = make_onnx_model([node], inputs, opset=opset)
    graph, b = wb.load(proto), wb.GraphBuilder()
    later_graph = b.build(z=b.gelu(b.input("w", [2])))
    saved = wb.to_onnx(
        graph.extract_subgraph(graph.nodes + later_graph.nodes, graph.outputs + later_graph.outputs)
    )
    assert saved.opset_import[0].version == 20
    saved_inputs = {
        value.name: (inputs | {"w": make_random_array(2)})[value.name] for value in saved.graph.input
    }
    assert_outputs_close({"y": run_onnxruntime(saved, saved_inputs)["y"]}, run_onnxruntime(proto, inputs))


def test_scan_of_opset_8_is_kept():
    body = helper.make_graph(
        [make_onnx_node("Add", ["state", "item"], ["next"])],
        "body",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [3]) for name in ("state", "item")],
        [helper.make_tensor_value_info("next", TensorProto.FLOAT, [3])],
    )
    nodes = [
        make_onnx_node("Scan", ["", "a", "b"], ["t"], body=body, num_scan_inputs=1),
        make_onnx_node("Softmax", ["t"], ["y"]),
    ]
    inputs = {"a": make_random_array(1, 3), "b": make_random_array(1, 4, 3)}
    check_round_trip(make_typed_model(nodes, inputs, opset=8), inputs)


def test_nearest_resize_rounds_as_onnxruntime_does():
    generator = np.random.default_rng(0)
    modes = ["half_pixel", "half_pixel_symmetric", "asymmetric", "align_corners", "pytorch_half_pixel"]
    roundings = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
    for _ in range(12):
        inputs, nodes, constants = {"x": np.arange(2 * generator.integers(1, 25), dtype="float32")}, [], {}
        for index in range(20):
            constants[f"s{index}"] = make_int64_array(generator.integers(1, 40))
            attrs = {"coordinate_transformation_mode": modes[index % 5], "nearest_mode": roundings[index % 4]}
            nodes.append(make_onnx_node("Resize", ["x", "", "", f"s{index}"], [f"y{index}"], **attrs))
        proto = make_onnx_model(nodes, inputs, constants, [n.output[0] for n in nodes])
        assert_outputs_close(
            wb.run(wb.load(proto), inputs, "reference"), run_onnxruntime(proto, inputs), tolerance=0
        )


def test_onnxruntime_fused_operators_in_an_old_opset():
    inputs = {"x": make_random_array(2, 8)}
    nodes = [
        make_onnx_node("LayerNormalization", ["x", "s"], ["t"]),
        make_onnx_node("SimplifiedLayerNormalization", ["t", "s"], ["y"]),
    ]
    proto = make_onnx_model(nodes, inputs, {"s": make_random_array(8)}, opset=11)
    graph = wb.optimize(wb.load(proto), budget=0).graph
    assert [node.is_opaque for node in graph.nodes] == [False, True]
    assert_outputs_close(wb.run(graph, inputs), run_onnxruntime(proto, inputs))
    assert_outputs_close(run_onnxruntime(wb.to_onnx(graph), inputs), run_onnxruntime(proto, inputs))
