"""Classes of bugs that other graph optimizers have had. Where runtimes disagree, NumPy or the ONNX specification
decides."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import workbench as wb
from tests.support.oracle import (
    assert_outputs_close,
    check_model,
    list_ops,
    make_int64_array,
    make_onnx_model,
    make_onnx_node,
    make_random_array,
    run_onnxruntime,
)

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


def make_arange(*shape):
    return np.arange(np.prod(shape), dtype="float32").reshape(shape)


def check_exact_output(nodes, x, constants, expected, opset=21):
    """Assert that the loaded, optimized and reloaded model map `x` exactly to `expected`. Return the optimized
    graph."""
    graph = wb.load(make_onnx_model(nodes, {"x": x}, constants, opset=opset))
    optimized = wb.optimize(graph, budget=0).graph
    for version, backend in (
        (graph, "reference"),
        (optimized, "cpu"),
        (wb.load(wb.to_onnx(optimized)), "reference"),
    ):
        assert_outputs_close(
            wb.run(version, {"x": x}, backend), {"y": np.asarray(expected, x.dtype)}, tolerance=0
        )
    return optimized


def make_slice(source, result, **operands):
    """Return a Slice node and its constant operands."""
    names = [f"{result}.{key}" if key in operands else "" for key in ("starts", "ends", "axes", "steps")]
    return make_onnx_node("Slice", [source, *names], [result]), {
        f"{result}.{k}": make_int64_array(*v) for k, v in operands.items()
    }


@pytest.mark.parametrize("rows", [3, 4])
@pytest.mark.parametrize("operands", [["t", "w"], ["w", "t"]])
@pytest.mark.parametrize("perm", [[0, 1], [1, 0]])
def test_gemm_reads_the_permutation_of_the_transpose_that_it_absorbs(rows, operands, perm):
    t = make_random_array(*((rows, 4) if operands[0] == "t" else (4, rows)))
    inputs = {"x": np.ascontiguousarray(t.transpose(perm)), "w": make_random_array(4, 4, seed=1)}
    check_model(
        make_onnx_model(
            [make_onnx_node("Transpose", ["x"], ["t"], perm=perm), make_onnx_node("Gemm", operands, ["y"])],
            inputs,
        ),
        inputs,
    )


@pytest.mark.parametrize("shape", [(2, 3, 4), (3, 3, 3)])
def test_two_permutations_compose(shape):
    nodes = [
        make_onnx_node("Transpose", ["x"], ["t"], perm=[1, 0, 2]),
        make_onnx_node("Transpose", ["t"], ["y"], perm=[0, 2, 1]),
    ]
    x = make_arange(*shape)
    assert len(check_exact_output(nodes, x, {}, x.transpose(1, 2, 0)).nodes) == 1


@pytest.mark.parametrize(
    ("start", "end", "step", "expected"),
    [
        (-1, INT64_MIN, -1, range(9, -1, -1)),  # the same shape in and out
        (9, 0, -3, [9, 6, 3]),
        (9, 2, -1, range(9, 2, -1)),
        (0, 5, -1, []),
        (-1, INT64_MAX, -1, []),  # onnxruntime reverses the axis
        (-100, INT64_MIN, -1, [0]),  # NumPy returns an empty array
        (INT64_MIN, INT64_MAX, INT64_MAX, [0]),
        (INT64_MAX, INT64_MIN, INT64_MIN, [9]),
    ],
)
def test_slice_bounds(start, end, step, expected):
    slice_node, constants = make_slice("x", "t", starts=[start], ends=[end], steps=[step])
    check_exact_output(
        [slice_node, make_onnx_node("Relu", ["t"], ["y"])], make_arange(10), constants, list(expected)
    )


def test_slices_that_share_a_source_and_their_constants():
    constants = dict(
        zip(["zero", "one", "two", "six", "seven", "last"], map(make_int64_array, [0, 1, 2, 6, 7, -1]))
    )
    nodes = [
        make_onnx_node("Slice", ["x", "one", "seven", "one"], ["t"]),
        make_onnx_node("Slice", ["t", "zero", "six", "last", "two"], ["y"]),
        make_onnx_node("Slice", ["t", "zero", "six", "zero", "two"], ["z"]),
    ]
    check_exact_output(nodes[:2], x := make_arange(6, 8), constants, x[:, [1, 3, 5]])
    check_model(make_onnx_model(nodes, {"x": x}, constants, ["y", "z"]), {"x": x}, tolerance=0)


@pytest.mark.parametrize("sizes", [(1, 4, 2, 1), (1, 17, 15, 2)])
def test_split_of_conv_channels_across_vector_boundaries(sizes):
    inputs, names = {"x": make_random_array(2, 3, 6, 6)}, list("abcd")
    nodes = [
        make_onnx_node("Conv", ["x", "w"], ["t"]),
        make_onnx_node("Split", ["t", "sizes"], names, axis=1),
    ]
    check_model(
        make_onnx_model(
            nodes,
            inputs,
            {"w": make_random_array(sum(sizes), 3, 1, 1), "sizes": make_int64_array(*sizes)},
            names,
        ),
        inputs,
    )


def test_one_model_at_two_sizes():
    constants = {"w": make_random_array(22, 3, 1, 1), "axis": make_int64_array(2)}
    nodes = [
        make_onnx_node("Conv", ["x", "w"], ["t"]),
        make_onnx_node("Squeeze", ["t", "axis"], ["u"]),
        make_onnx_node("Neg", ["u"], ["y"]),
    ]
    proto = make_onnx_model(nodes, {"x": make_random_array(1, 3, 1, 5)}, constants)
    proto.graph.input[0].type.tensor_type.shape.dim[3].dim_param = "width"
    programs = {n: wb.compile(wb.optimize(wb.load(proto, dims={"width": n}), budget=0).graph) for n in (5, 7)}
    for width, program in programs.items():
        inputs = {"x": make_random_array(1, 3, 1, width)}
        assert_outputs_close(program(inputs), run_onnxruntime(proto, inputs))
    # A saved model declares static sizes, so no runtime accepts another shape.
    assert wb.to_onnx(programs[5].graph).graph.input[0].type.tensor_type.shape.dim[3].dim_value == 5
    with pytest.raises(wb.WorkbenchError, match="needs"):
        programs[5](inputs)


def test_a_view_inside_a_concat_is_not_read_as_dense():
    nodes = [
        make_onnx_node("Split", ["x"], ["a", "b"], axis=1, num_outputs=2),
        make_onnx_node("Conv", ["b", "w"], ["t"], pads=[1] * 4),
        make_onnx_node("Relu", ["t"], ["r"]),
        make_onnx_node("Add", ["r", "b"], ["c"]),
        make_onnx_node("Concat", ["a", "b", "c"], ["y"], axis=1),
    ]
    check_model(
        make_onnx_model(
            nodes, inputs := {"x": make_random_array(2, 8, 5, 6)}, {"w": make_random_array(4, 4, 3, 3)}
        ),
        inputs,
    )


def test_padding_position_is_preserved_through_reshape():
    nodes = [
        make_onnx_node("Pad", ["x", "p"], ["t"]),
        make_onnx_node("Reshape", ["t", "s"], ["u"]),
        make_onnx_node("Transpose", ["u"], ["y"]),
    ]
    check_exact_output(
        nodes,
        make_arange(2, 3) + 1,
        {"p": make_int64_array(0, 0, 0, 1), "s": make_int64_array(4, 2)},
        [[1, 3, 4, 6], [2, 0, 5, 0]],
    )


@pytest.mark.parametrize(
    ("shape", "first", "second", "allowzero", "expected"),
    [((0, 6, 2), (3, 2, -1), (0, 0, 3), 1, (0, 0, 3)), ((2, 3, 4), (6, 4), (0, 2, 2), 0, (6, 2, 2))],
)
def test_a_zero_in_a_chain_of_reshapes(shape, first, second, allowzero, expected):
    nodes = [
        make_onnx_node("Reshape", ["x", "a"], ["t"]),
        make_onnx_node("Reshape", ["t", "b"], ["y"], allowzero=allowzero),
    ]
    graph = check_exact_output(
        nodes,
        x := make_arange(*shape),
        {"a": make_int64_array(*first), "b": make_int64_array(*second)},
        x.reshape(expected),
    )
    assert run_onnxruntime(wb.to_onnx(graph), {"x": x})["y"].shape == expected


@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (6, 6, 6, 6)])
@pytest.mark.parametrize(
    ("op", "operands", "attrs"),
    [
        ("Slice", [make_int64_array(1, 2), make_int64_array(5, 5), make_int64_array(-1, 1)], {}),
        ("Concat", ["t"], {"axis": -3}),
        ("Unsqueeze", [make_int64_array(-1)], {}),
        ("ReduceMean", [make_int64_array(2)], {"keepdims": 0}),
        ("Pad", [make_int64_array(0, 1, 2, 3, 1, 0, 4, 5)], {}),
        ("Add", ["width_vector"], {}),
        ("Add", [make_random_array(6, 1, 1)], {}),
        ("Reshape", [make_int64_array(2, -1, 3)], {}),
    ],
)
def test_axes_follow_a_change_of_layout(shape, op, operands, attrs):
    constants = {"w": make_random_array(6, shape[1], 1, 1), "width_vector": make_random_array(shape[3])}
    constants |= {f"c{index}": value for index, value in enumerate(operands) if not isinstance(value, str)}
    names = [value if isinstance(value, str) else f"c{index}" for index, value in enumerate(operands)]
    nodes = [make_onnx_node("Conv", ["x", "w"], ["t"]), make_onnx_node(op, ["t", *names], ["y"], **attrs)]
    proto = make_onnx_model(nodes, inputs := {"x": make_random_array(*shape)}, constants)
    channels_last = wb.infer_layout(wb.load(proto), prefer="NHWC")
    assert channels_last.steps
    for graph in (channels_last.graph, wb.optimize(channels_last.graph, budget=0).graph):
        assert_outputs_close(wb.run(graph, inputs, "reference"), run_onnxruntime(proto, inputs))


def test_one_transpose_does_not_become_four():
    inputs = {
        "x": make_random_array(2, 3, 4),
        **{name: make_random_array(2, 4, 3, seed=ord(name)) for name in "abc"},
    }
    nodes = [
        make_onnx_node("Transpose", ["x"], ["t"], perm=[0, 2, 1]),
        make_onnx_node("Concat", [*"tabc"], ["y"], axis=1),
    ]
    check_model(proto := make_onnx_model(nodes, inputs), inputs, tolerance=0)
    assert list_ops(wb.infer_layout(wb.load(proto)).graph).count("Transpose") == 1


def compute_conv_transpose(x, w, strides, dilations, extra=0):
    """Compute an unpadded ConvTranspose by its definition: each input element adds a scaled kernel to the output."""
    sizes = [
        (n - 1) * s + (k - 1) * d + 1 + extra
        for n, k, s, d in zip(x.shape[2:], w.shape[2:], strides, dilations)
    ]
    y = np.zeros((len(x), w.shape[1], *sizes), x.dtype)
    for i, j, r, s in np.ndindex(*x.shape[2:], *w.shape[2:]):
        row, column = i * strides[0] + r * dilations[0], j * strides[1] + s * dilations[1]
        y[:, :, row, column] += x[:, :, i, j] @ w[:, :, r, s]
    return y


@pytest.mark.parametrize(
    ("attrs", "crop"),
    [
        ({"auto_pad": "SAME_UPPER"}, slice(0, 6)),
        ({"auto_pad": "SAME_LOWER"}, slice(1, 7)),
        ({"auto_pad": "SAME_UPPER", "output_padding": [1, 1]}, slice(1, 7)),
        ({"strides": [2, 1], "dilations": [3, 1]}, slice(None)),
    ],
)
def test_the_extent_of_a_conv_transpose(attrs, crop):
    x, w, attrs = make_arange(1, 2, 3, 3) - 8, make_arange(2, 1, 3, 3) - 5, {"strides": [2, 2], **attrs}
    uncropped = compute_conv_transpose(
        x, w, attrs["strides"], attrs.get("dilations", [1, 1]), "output_padding" in attrs
    )
    check_exact_output(
        [make_onnx_node("ConvTranspose", ["x", "w"], ["y"], **attrs)], x, {"w": w}, uncropped[..., crop, crop]
    )


def test_batch_norm_after_a_depthwise_convolution_with_a_multiplier():
    constants = {
        "w": make_random_array(8, 1, 3, 3),
        **{name: np.abs(make_random_array(8, seed=ord(name))) + 0.5 for name in "sbmv"},
    }
    nodes = [
        make_onnx_node("Conv", ["x", "w"], ["t"], group=4),
        make_onnx_node("BatchNormalization", [*"tsbmv"], ["y"]),
    ]
    assert list_ops(
        check_model(
            make_onnx_model(nodes, inputs := {"x": make_random_array(2, 4, 5, 5)}, constants), inputs
        ).graph
    ) == ["Conv"]


def test_zero_padding_before_max_pool_affects_the_maximum():
    nodes = [
        make_onnx_node("Pad", ["x", "p"], ["t"]),
        make_onnx_node("MaxPool", ["t"], ["y"], kernel_shape=[3, 3], strides=[3, 3]),
    ]
    check_exact_output(
        nodes,
        -1 - make_arange(1, 1, 4, 4),
        {"p": make_int64_array(0, 0, 1, 1, 0, 0, 1, 1)},
        np.zeros((1, 1, 2, 2)),
    )


@pytest.mark.parametrize("outputs", [["t", "y"], ["y"], ["x", "y"], ["y", "t", "x"]])
def test_transposes_that_cancel_keep_their_outputs(outputs):
    nodes = [make_onnx_node("Transpose", ["x"], ["t"]), make_onnx_node("Transpose", ["t"], ["y"])]
    check_model(
        make_onnx_model(nodes, inputs := {"x": make_arange(2, 3)}, outputs=outputs), inputs, tolerance=0
    )


def test_matmul_with_two_consumers_runs_once():
    nodes = [
        make_onnx_node("MatMul", ["x", "w"], ["t"]),
        make_onnx_node("Add", ["t", "b"], ["y"]),
        make_onnx_node("Mul", ["t", "b"], ["z"]),
    ]
    proto = make_onnx_model(
        nodes,
        inputs := {"x": make_random_array(2, 3)},
        {"w": make_random_array(3, 4), "b": make_random_array(4)},
        ["y", "z"],
    )
    assert [kernel.kind for kernel in wb.compile(check_model(proto, inputs).graph).kernels].count(
        "contraction"
    ) == 1


def make_weighted_branch(*nodes, **constants):
    weights = [onnx.numpy_helper.from_array(value, name) for name, value in constants.items()]
    return helper.make_graph(
        nodes, "branch", [], [helper.make_tensor_value_info("r", TensorProto.FLOAT, None)], weights
    )


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize("condition_value", [True, False])
def test_if_with_constant_condition_is_inlined(condition_value, opset):
    def make_if(result, condition, source):
        inner = make_onnx_node(
            "If",
            ["dynamic"],
            ["r"],
            then_branch=make_nested_branch(make_onnx_node("Neg", ["v"], ["r"])),
            else_branch=make_nested_branch(make_onnx_node("Abs", ["v"], ["r"])),
        )
        then = make_weighted_branch(make_onnx_node("Add", [source, "k"], ["v"]), inner)
        otherwise = make_weighted_branch(
            make_onnx_node("Mul", [source, "v"], ["r"]), v=make_random_array(3, seed=1)
        )
        return make_onnx_node("If", [condition], [result], then_branch=then, else_branch=otherwise)

    def make_nested_branch(node):
        nested_branch = make_weighted_branch(node)
        nested_branch.output[0].name = nested_branch.node[0].output[0] = "nested_output"
        return nested_branch

    nodes = [
        make_onnx_node("Relu", ["x"], ["u"]),
        make_onnx_node("Identity", ["u"], ["t"]),
        make_onnx_node("Not", ["c"], ["d"]),
    ]
    nodes += [make_if("z", "c", "t"), make_if("y", "d", "z")]
    inputs = {"x": make_random_array(2, 3), "dynamic": np.array(True)}
    graph = check_model(
        make_onnx_model(
            nodes, inputs, {"k": make_random_array(3), "c": np.array(condition_value)}, opset=opset
        ),
        inputs,
        generated=False,
    ).graph
    assert sorted(list_ops(graph)) == ["Add", "If", "Mul", "Relu"]


@pytest.mark.parametrize(("opset", "group"), [(11, 12), (13, 4)])
def test_softmax_default_axis_depends_on_the_opset(opset, group):
    check_exact_output(
        [make_onnx_node("Softmax", ["x"], ["y"])],
        np.zeros((2, 3, 4), "float32"),
        {},
        np.full((2, 3, 4), 1 / group),
        opset,
    )


@pytest.mark.parametrize(("attrs", "expected"), [({"start": 2}, [5, 7]), ({"start": -9, "end": -2}, [1, 3])])
def test_shape_with_start_and_end(attrs, expected):
    check_exact_output(
        [make_onnx_node("Shape", ["x"], ["y"], **attrs)], np.zeros((1, 3, 5, 7), "int64"), {}, expected
    )


def test_folded_external_weight_is_saved_once_from_another_directory(tmp_path, monkeypatch):
    nodes = [make_onnx_node("Transpose", ["w"], ["t"]), make_onnx_node("MatMul", ["x", "t"], ["y"])]
    proto = make_onnx_model(
        nodes, inputs := {"x": make_random_array(2, 32)}, {"w": make_random_array(64, 32)}
    )
    expected = run_onnxruntime(proto, inputs)
    (tmp_path / "model").mkdir()
    onnx.save(proto, tmp_path / "model/m.onnx", save_as_external_data=True, location="w.bin")
    monkeypatch.chdir(tmp_path)
    wb.save(wb.optimize(wb.load("model/m.onnx"), budget=0).graph, "out.onnx")
    assert_outputs_close(run_onnxruntime(tmp_path / "out.onnx", inputs), expected)
    assert 64 * 32 * 4 < (tmp_path / "out.onnx").stat().st_size < 64 * 32 * 4 + 500


@pytest.mark.parametrize(
    ("intermediate_type", "x", "expected"),
    [(TensorProto.FLOAT16, [1e-12, 123456.7], [0, np.inf]), (TensorProto.INT32, [-1.5, 2.7], [-1, 2])],
)
def test_lossy_cast_pair_is_not_eliminated(intermediate_type, x, expected):
    nodes = [
        make_onnx_node("Cast", ["x"], ["t"], to=intermediate_type),
        make_onnx_node("Cast", ["t"], ["y"], to=TensorProto.FLOAT),
    ]
    check_exact_output(nodes, np.array(x, "float32"), {}, expected)


def test_omitted_operands_in_unnamed_nodes():
    slice_node, constants = make_slice("t", "u", starts=[1, 0], ends=[2, 3], steps=[1, 2])
    nodes = [
        make_onnx_node("Clip", ["x", "", "maximum"], ["t"]),
        slice_node,
        make_onnx_node("MatMul", ["u", "w"], ["y"]),
    ]
    proto = make_onnx_model(
        nodes,
        inputs := {"x": make_random_array(2, 3)},
        constants | {"maximum": np.float32(0.25), "w": make_random_array(2, 4)},
    )
    before = proto.SerializeToString()
    first, second = (wb.to_onnx(check_model(proto, inputs).graph).SerializeToString() for _ in range(2))
    assert first == second and proto.SerializeToString() == before
