"""Channels-last graphs, and the transposes that onnxruntime leaves in them."""

import tempfile
from math import prod
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import workbench as wb
from workbench.graph.algorithms import find_live_nodes
from workbench.rewrite.layout import transposed_bytes

TO_CHANNELS_FIRST, TO_CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)


def build_channels_last_graph(seed, operator_count, branching):
    """Build a random graph with each Conv between two Transposes, as TensorFlow converters write it."""
    rng, b = np.random.default_rng(seed), wb.GraphBuilder()

    def choose_option(*options):
        return options[rng.integers(len(options))]

    def make_weights(*shape):
        return rng.standard_normal(shape, np.float32) / prod(shape[1:]) ** 0.5

    def add_conv(x):
        size, filters = choose_option(1, 3), choose_option(2, 3, 4, 8)
        y = b.conv(
            b.transpose(x, TO_CHANNELS_FIRST), make_weights(filters, x.shape[3], size, size), pads=size // 2
        )
        return b.transpose(y, TO_CHANNELS_LAST)

    def make_second_operand(x):
        """Return a function of `x` in a chain, and any tensor of the same shape if `branching`."""
        same_shape = [tensor for tensor in tensors if tensor.shape == x.shape and branching]
        if branching and rng.random() < 0.2:
            return b.input(f"x{len(tensors)}", x.shape)
        return choose_option(*same_shape) if same_shape else b.tanh(x)

    def add_operator(x):
        axis = int(rng.integers(1, 4))
        size, is_small = x.shape[axis], x.size < 2000
        return choose_option(
            add_conv,
            add_conv,
            lambda x: b.slice(x, size // 3, size, axis - 4 * choose_option(0, 1)),
            lambda x: (
                b.pad(x, (0, *rng.integers(0, 2, 3), 0, *rng.integers(0, 2, 3))) if is_small else add_conv(x)
            ),
            lambda x: (
                b.concat(x, make_second_operand(x), axis=axis) if is_small else b.slice(x, 0, size, axis, 2)
            ),
            lambda x: b.add(
                x,
                choose_option(make_second_operand(x), make_weights(x.shape[3]), make_weights(x.shape[2], 1)),
            ),
            lambda x: b.where(b.greater(x, 0), x, make_second_operand(x)),
            lambda x: b.sub(x, choose_option(b.reduce_mean, b.reduce_max)(x, axis)),
            lambda x: b.softmax(x, axis=axis),
        )(x)

    tensors = [b.input("x", (choose_option(1, 2), *rng.integers(3, 9, 3)))]
    tensors.append(add_conv(tensors[0]))
    for _ in range(operator_count):
        tensors.append(add_operator(choose_option(*tensors[-3:]) if branching else tensors[-1]))
    extra_outputs = [tensor for tensor in tensors[1:] if branching and rng.random() < 0.15]
    graph = b.build(tensors[-1], *extra_outputs)
    return graph.extract_subgraph(find_live_nodes(graph.nodes, graph.outputs), graph.outputs)


def measure_onnxruntime_transposes(graph):
    """Return the bytes that transposes move after onnxruntime optimizes `graph`, without its blocked layouts."""
    with tempfile.TemporaryDirectory() as directory:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath, options.log_severity_level = (
            str(Path(directory) / "optimized.onnx"),
            4,
        )
        onnxruntime.InferenceSession(wb.to_onnx(graph).SerializeToString(), options, ["CPUExecutionProvider"])
        return transposed_bytes(wb.load(onnx.load(options.optimized_model_filepath)))
