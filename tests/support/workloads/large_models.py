"""ONNX models with many nodes or large weights."""

import random

import numpy as np
import onnx
from onnx import helper, numpy_helper

import workbench as wb

make_node = helper.make_node
SLICE_CONSTANTS = {"start": [1], "end": [1 << 30], "axis": [3]}  # drops the first column


def _make_model(nodes, shape, constants, outputs, opset=18):
    x = helper.make_tensor_value_info("t0", onnx.TensorProto.FLOAT, shape)
    graph = helper.make_graph(nodes, "scale", [x], [onnx.ValueInfoProto(name=y) for y in outputs])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    for name in list(constants):
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(constants.pop(name)), name))
    return model


def _make_block(kind, k, x, y):
    """Return the nodes of block `k`, from `x` to `y`, and their constants."""
    a, b, c, w = (f"{letter}{k}" for letter in "abcw")
    value = np.float32(1 + (-1) ** k * k / 1e7)
    match kind:
        case "identities":
            return [make_node("Identity", [x], [y])], {}
        case "transposes":
            return [make_node("Transpose", [x], [a], perm=[0, 2, 3, 1]), make_node("Relu", [a], [y])], {}
        case "reshapes":
            return [make_node("Reshape", [x, w], [y])], {w: np.array([[4, 16], [2, 32], [8, 8]][k % 3])}
        case "scales":
            return [make_node("Mul", [x, w], [y]) if k else make_node("Conv", [x, "f"], [y])], {w: value}
        case "duplicates":
            return [make_node("Relu", ["t0"], [a]), make_node("Add", [x, a], [y])], {}
        case "fan-out":
            return [
                make_node("Identity", ["t0"], [a]),
                make_node("Mul", [a, w], [b]),
                make_node("Add", [x, b], [y]),
            ], {w: value}
        case "constants":
            return [make_node("Neg", [f"a{k - 1}" if k else "f"], [a]), make_node("Add", [x, a], [y])], {}
        case "opaque":
            return [make_node("Atan", [x], [a]), make_node("Relu", [a], [y])], {}
        case "concats":
            return [make_node("Concat", [x, "t0"], [y], axis=1)], {}
        case "concats of distinct operands":
            return [make_node("Mul", ["t0", w], [a]), make_node("Concat", [a, x], [y], axis=1)], {w: value}
        case "pads":
            return [make_node("Pad", [x, w], [y])], {w: np.array([0, 0, k % 2, 0, 0, 0, 0, 1])}
        case "slices":
            return [make_node("Slice", [x, "start", "end", "axis"], [y])], SLICE_CONSTANTS
        case "permutations":
            return [make_node("Transpose", [x], [y], perm=[[0, 2, 3, 1], [0, 1, 3, 2]][k % 2])], {}
        case "mixed movement":
            nodes = [
                make_node("Concat", [x, "t0"], [a], axis=1),
                make_node("Transpose", [a], [b], perm=[0, 1, 3, 2]),
            ]
            nodes += [
                make_node("Pad", [b, "pads"], [c]),
                make_node("Slice", [c, "start", "end", "axis"], [y]),
            ]
            return nodes, {"pads": np.array([0] * 7 + [1])} | SLICE_CONSTANTS
    conv_nodes = [make_node("Conv", [x, "f"], [a]), make_node("BatchNormalization", [a, w, w, w, w], [b])]
    return [*conv_nodes, make_node("Relu", [b], [c]), make_node("Add", [c, x], [y])], {w: np.full(4, value)}


KINDS = [
    "residual",
    "residual, opset 11",
    "identities",
    "transposes",
    "reshapes",
    "scales",
    "duplicates",
    "fan-out",
]
MOVEMENT_KINDS = [
    "concats",
    "concats of distinct operands",
    "pads",
    "slices",
    "permutations",
    "mixed movement",
]
SPLIT_KINDS = ["wide split", "wide split with slices", "wide slices"]
WIDE_KINDS = [
    "wide concat",
    "wide sum",
    "wide identities",
    "wide duplicates",
    "wide constants",
    "wide outputs",
]


def make_branch(kind, k, y):
    """Return the nodes of branch `k` of a wide model, from `source` to `y`, and their constants."""
    a, w = f"a{k}", f"w{k}"
    scale, constants = make_node("Mul", ["source", w], [a]), {w: np.float32(2 + k)}
    match kind:
        case "wide split":
            return [make_node("Transpose", [f"s{k}"], [y], perm=[0, 2, 1, 3])], {}
        case "wide split with slices":
            return [make_node("Slice", [f"s{k}", "start", "end", "axis"], [y])], SLICE_CONSTANTS
        case "wide slices":
            return [make_node("Slice", ["source", w, f"w{k + 1}"], [y])], {w: [k], f"w{k + 1}": [k + 1]}
        case "wide identities":
            return [scale, make_node("Identity", [a], [y])], constants
        case "wide outputs":
            return [
                scale,
                make_node("Identity", [a], [f"b{k}"]),
                make_node("Relu", [f"b{k}"], [y]),
            ], constants
        case "wide matmuls":
            return [make_node("MatMul", ["source", w], [y])], {w: np.eye(4, dtype=np.float32) * (2 + k)}
        case "wide duplicates":
            return [make_node("Relu", ["source"], [y])], {}
        case "wide constants" if k:
            return [make_node("Neg", [w], [y])], {w: np.full((1, 4, 4, 4), k, np.float32)}
    return [scale, make_node("Transpose", [a], [y], perm=[0, 1, 3, 2])], constants


def make_wide_model(kind, count):
    """Return `count` parallel branches from one tensor, which are all outputs or all operands of one node."""
    outputs, constants = [f"y{k}" for k in range(count)], {}
    nodes = [make_node("Transpose", ["t0"], ["source"], perm=[0, 1, 3, 2])]
    if "split" in kind:
        nodes.append(make_node("Split", ["source"], [f"s{k}" for k in range(count)], num_outputs=count))
    for k, output in enumerate(outputs):
        branch_nodes, branch_constants = make_branch(kind, k, output)
        nodes += branch_nodes
        constants |= branch_constants
    if kind != "wide outputs":
        nodes.append(
            make_node("Sum", outputs, ["y"]) if "sum" in kind else make_node("Concat", outputs, ["y"], axis=1)
        )
        outputs = ["y"]
    return _make_model(nodes, (count if kind in SPLIT_KINDS else 1, 4, 4, 4), constants, outputs)


def make_long_model(kind, count):
    if kind in WIDE_KINDS:
        return make_wide_model(kind, count)
    nodes, constants, k = [], {"f": np.eye(4, dtype=np.float32).reshape(4, 4, 1, 1)}, 0
    while len(nodes) < count:
        block_nodes, block_constants = _make_block(kind, k, f"t{k}", f"t{k + 1}")
        nodes += block_nodes
        constants |= block_constants
        k += 1
    # Definitions are cached by shape. A channel count that depends on `count` keeps one run from warming the next.
    shape = (1, 2 + count % 11 if kind in MOVEMENT_KINDS else 4, 4, count + 4 if kind == "slices" else 4)
    return _make_model(nodes, shape, constants, [f"t{k}"], 11 if "11" in kind else 18)


def make_heavy_model(mebibytes, layers=4, chain_length=6):
    """Return MatMul layers whose weights take `mebibytes` in all.

    Each weight passes through `chain_length` foldable operators, and then absorbs the scale after its MatMul."""
    size = int((mebibytes * 2**20 / 4 / layers) ** 0.5)
    nodes, constants = [], {"half": np.float32(0.5)}
    for k in range(layers):
        constants[f"w{k}.0"] = np.random.default_rng(k).standard_normal((size, size), np.float32)
        for step in range(chain_length):
            source, targets = f"w{k}.{step}", [f"w{k}.{step + 1}"]
            nodes.append(
                make_node("Mul", [source, "half"], targets)
                if step
                else make_node("Transpose", [source], targets)
            )
        nodes += [make_node("MatMul", [f"t{k}", f"w{k}.{chain_length}"], [f"p{k}"])]
        nodes += [make_node("Mul", [f"p{k}", "half"], [f"q{k}"]), make_node("Tanh", [f"q{k}"], [f"t{k + 1}"])]
    return _make_model(nodes, (1, size), constants, [f"t{layers}"])


def build_dense_graph(count, seed=0, repeating=False):
    """Build `count` nodes without scopes, each of which reads one or two of the last few tensors."""
    b, rng = wb.GraphBuilder(f"{count} nodes"), random.Random(seed)
    tensors = [b.input("x", (4, 8))]
    for index in range(count):
        if repeating and index % 25 == 0:
            rng.seed(seed)
        op, lookback = rng.choice(["Tanh", "Sin", "Relu", "Add", "Mul", "Identity"]), rng.randint(1, 9)
        extra_operands = (
            [tensors[-min(lookback, len(tensors))]] if op == "Add" else [np.float32(rng.uniform(0.5, 1.5))]
        )
        tensors.append(b.op(op, tensors[-1], *(extra_operands if op in ("Add", "Mul") else ())))
    return b.build(tensors[-1])
