"""Builds models with onnx's helpers, and computes their expected outputs on onnxruntime without optimization."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import workbench as wb

make_onnx_node = helper.make_node


def make_random_array(*shape, dtype="float32", seed=0):
    generator = np.random.default_rng([seed, *shape])
    if np.dtype(dtype).kind == "f":
        return np.asarray(generator.standard_normal(shape)).astype(dtype)
    if dtype == "bool":
        return np.asarray(generator.random(shape) < 0.5)
    return np.asarray(generator.integers(-9 if np.dtype(dtype).kind == "i" else 0, 10, shape)).astype(dtype)


def make_int64_array(*values):
    return np.array(values, np.int64)


def make_onnx_model(nodes, inputs, constants=None, outputs=("y",), opset=22, ir_version=10):
    input_infos = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in inputs.items()
    ]
    weights = [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()]
    graph = helper.make_graph(
        nodes, "test", input_infos, [onnx.ValueInfoProto(name=n) for n in outputs], weights
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=ir_version)


def run_onnxruntime(proto, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    source = proto.SerializeToString() if isinstance(proto, onnx.ModelProto) else str(proto)
    session = onnxruntime.InferenceSession(source, options)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs)))


def assert_outputs_close(actual, expected, tolerance=None):
    """Assert that float outputs agree within `tolerance` times their largest magnitude, and all others exactly."""
    assert list(actual) == list(expected)
    for name, array in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (array.shape, array.dtype), name
        relative_tolerance = (
            {2: 2e-3, 4: 2e-5, 8: 1e-12}.get(array.itemsize) if tolerance is None else tolerance
        )
        if array.dtype.kind == "f" and relative_tolerance:
            scale = float(np.abs(array[np.isfinite(array)]).max(initial=0))
            np.testing.assert_allclose(
                actual[name], array, rtol=0, atol=relative_tolerance * scale, err_msg=name
            )
        else:
            np.testing.assert_array_equal(actual[name], array, err_msg=name)


def check_model(proto, inputs, tolerance=None, generated=True):
    """Compare `proto` on both backends, optimized and saved, with onnxruntime. Return the result of `optimize`.

    With `generated`, also assert that no node is opaque."""
    expected, graph = run_onnxruntime(proto, inputs), wb.load(proto)
    assert not generated or not any(node.is_opaque for node in graph.nodes)
    result = wb.optimize(graph, budget=0)
    assert_outputs_close(wb.run(graph, inputs, "reference"), expected, tolerance)
    assert_outputs_close(wb.run(graph, inputs), expected, tolerance)
    if result.steps:
        assert_outputs_close(wb.run(result.graph, inputs), expected, tolerance)
    saved = wb.to_onnx(result.graph)
    if all(tensor.is_static for tensor in graph.outputs):
        onnx.checker.check_model(saved, full_check=True)
    assert_outputs_close(run_onnxruntime(saved, inputs), expected, tolerance)
    return result


def list_ops(graph):
    return [node.op for node in graph.nodes]
