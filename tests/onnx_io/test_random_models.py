"""Random ONNX models with several outputs, shared tensors, mixed dtypes, empty and rank-0 tensors, NaN and infinity.

They are built with onnx's helpers, so onnxruntime's results are independent of the workbench."""

import numpy as np
import onnx
from hypothesis import assume, given
from hypothesis import strategies as st
from onnx import helper

import workbench as wb
from tests.support.oracle import (
    assert_outputs_close,
    make_int64_array,
    make_onnx_model,
    make_onnx_node,
    run_onnxruntime,
)

DTYPES = ["float32"] * 4 + ["float64", "float16", "int32", "int64", "int8", "uint8", "bool"]
SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 7, 17, 0]
# In onnxruntime, these operators' results on NaN depend on the instruction set, as does an out-of-range float cast.
NAN_UNSPECIFIED_OPS = {
    "ReduceMax",
    "ReduceMin",
    "ArgMax",
    "ArgMin",
    "MaxPool",
    "TopK",
    "Sign",
    "Softmax",
    "LogSoftmax",
}


class ModelGenerator:
    """Adds one random node at a time, and keeps it if onnxruntime runs it.

    Floats are small multiples of 0.25, so arithmetic on them is exact in any order. The output of an operator such as
    Exp is marked as rounded, and is then only moved or negated: it never feeds a comparison or a subtraction."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.opset = self.choose_option([13, 17, 18, 21, 22])
        self.nodes, self.inputs, self.constants, self.values, self.rounded = [], {}, {}, {}, set()
        self.add_random_tensor(self.draw_shape(), self.choose_option(DTYPES), self.inputs)

    def choose_option(self, options):
        return options[self.random.integers(len(options))]

    def draw_shape(self):
        return [self.choose_option(SIZES) for _ in range(self.choose_option([0, 1, 2, 2, 3, 3, 4, 4]))]

    def generate_name(self):
        return f"t{len(self.values)}{self.choose_option(['', ':0', '/Conv', ' <é>'])}"

    def add_random_tensor(self, shape, dtype, destination=None):
        kind = np.dtype(dtype).kind
        array = self.random.integers(0 if kind in "ub" else -6, 2 if kind == "b" else 7, shape)
        array = np.asarray(array / 4 if kind == "f" else array).astype(dtype)
        if kind == "f" and self.random.random() < 0.15:
            array[self.random.random(shape) < 0.2] = self.choose_option([np.nan, np.inf, -np.inf])
        return self.add_tensor(
            array, self.choose_option([self.inputs, self.constants]) if destination is None else destination
        )

    def add_tensor(self, array, destination=None):
        name = self.generate_name()
        self.values[name] = (self.constants if destination is None else destination)[name] = array
        return name

    def choose_operand(self, x, dtype=None):
        shape, dtype = self.values[x].shape, dtype or self.values[x].dtype
        same_type_names = [n for n, v in self.values.items() if (v.shape, v.dtype) == (shape, dtype)]
        if same_type_names and self.random.random() < 0.5:
            return self.choose_option(same_type_names)
        return self.add_random_tensor(
            [self.choose_option([1, n]) for n in shape][self.choose_option([0, 0, 1, 9]) :], dtype
        )

    def iter_node_factories(self, x):
        """Yield functions that each return an operator, its operands and its attributes, for the operand `x`."""
        choose_option, add_tensor, value = self.choose_option, self.add_tensor, self.values[x]
        shape, rank, dtype = value.shape, value.ndim, value.dtype
        target_type = helper.np_dtype_to_tensor_dtype(np.dtype(choose_option(DTYPES)))
        yield lambda: (
            choose_option(["Identity", "Neg", "Abs", "Relu", "Not", "Sign", "Floor", "Round", "IsNaN"]),
            [x],
            {},
        )
        yield lambda: (
            choose_option(["Tanh", "Sigmoid", "Exp", "Sqrt", "Erf", "Reciprocal", "Softplus"]),
            [x],
            {},
        )
        for _ in range(3):
            yield lambda: (
                choose_option(["Add", "Sub", "Mul", "Max", "Min"]),
                [x, self.choose_operand(x)][:: choose_option([1, -1])],
                {},
            )
        yield lambda: (
            choose_option(["Less", "Equal", "GreaterOrEqual", "And", "Xor"]),
            [x, self.choose_operand(x)],
            {},
        )
        yield lambda: (
            choose_option(["Div", "Mod"]),
            [x, add_tensor(np.array(choose_option([1, 2, 4, -2])).astype(dtype))],
            {},
        )
        yield lambda: ("Where", [self.choose_operand(x, np.dtype(bool)), x, self.choose_operand(x)], {})
        yield lambda: ("Cast", [x], {"to": target_type})
        yield lambda: (
            "Clip",
            [x, choose_option(["", self.add_random_tensor((), dtype)]), self.add_random_tensor((), dtype)],
            {},
        )
        yield lambda: (
            "Unsqueeze",
            [x, add_tensor(make_int64_array(choose_option(range(-rank - 1, rank + 1))))],
            {},
        )
        yield lambda: ("Squeeze", [x], {})
        yield lambda: ("Flatten", [x], {"axis": choose_option(range(rank + 1))})
        yield lambda: (
            "Reshape",
            [x, add_tensor(make_int64_array(*self.random.permutation(shape)))],
            {"allowzero": 1},
        )
        yield lambda: (
            "Reshape",
            [
                x,
                add_tensor(
                    choose_option([make_int64_array(-1), make_int64_array(0, -1), make_int64_array()])
                ),
            ],
            {},
        )
        yield lambda: (
            "Expand",
            [
                x,
                add_tensor(
                    make_int64_array(
                        choose_option(SIZES), *[choose_option(SIZES) if n == 1 else 1 for n in shape]
                    )
                ),
            ],
            {},
        )
        yield lambda: (choose_option(["Shape", "Size", "NonZero"] if rank else ["Shape"]), [x], {})
        if not rank:
            return
        axis = choose_option(range(-rank, rank))
        size, axes = shape[axis], add_tensor(make_int64_array(axis))

        def make_reduction():
            op = "Reduce" + choose_option(["Sum", "Sum", "Max", "Min", "Mean", "L1", "SumSquare"])
            as_input = self.opset >= 18 or op == "ReduceSum"
            return (
                op,
                [x, axes][: 1 + as_input],
                {"keepdims": choose_option([0, 1])} | ({} if as_input else {"axes": [axis]}),
            )

        def make_slice():
            bounds = [add_tensor(make_int64_array(choose_option([-99, -2, -1, 0, 1, 2, 99]))) for _ in "ab"]
            return (
                "Slice",
                [x, *bounds, axes, add_tensor(make_int64_array(choose_option([1, 1, 2, -1, -3])))],
                {},
            )

        def make_pad():
            pads = add_tensor(self.random.choice([0, 0, 0, 1, 2, -1], 2 * rank))
            return "Pad", [x, pads, choose_option(["", self.add_random_tensor((), dtype)])], {}

        yield from (make_reduction, make_reduction, make_slice, make_slice, make_pad)
        yield from [lambda: ("Transpose", [x], {"perm": self.random.permutation(rank).tolist()})] * 3
        yield lambda: ("Concat", [x, self.choose_operand(x), x][: choose_option([1, 2, 3])], {"axis": axis})
        yield lambda: (
            "Split",
            [x, add_tensor(make_int64_array(size // 2, size - size // 2))],
            {"axis": axis},
        )
        yield lambda: (
            "Tile",
            [x, add_tensor(make_int64_array(*[choose_option([1, 1, 1, 2, 2, 0]) for _ in shape]))],
            {},
        )
        indices = self.random.integers(-size, max(size, 1), choose_option([(), (0,), (3,), (2, 2)]))
        yield lambda: (
            "Gather",
            [x, add_tensor(np.asarray(indices), choose_option([self.inputs, None]))],
            {"axis": axis},
        )
        yield lambda: (
            choose_option(["ArgMax", "ArgMin"]),
            [x],
            {"axis": axis, "keepdims": choose_option([0, 1])},
        )
        yield lambda: (choose_option(["Softmax", "LogSoftmax"]), [x], {"axis": axis})
        yield lambda: ("CumSum", [x, add_tensor(np.array(axis))], {})
        yield lambda: (
            "MatMul",
            [x, self.add_random_tensor([shape[-1], choose_option(SIZES)][: choose_option([1, 2, 2])], dtype)],
            {},
        )
        yield lambda: (
            "Gemm",
            [x, self.add_random_tensor([3, shape[-1]], dtype), self.add_random_tensor([3], dtype)],
            {"transB": 1},
        )
        if rank > 2 and value.size:
            window = {
                "kernel_shape": [choose_option([1, 2, 3])] * (rank - 2),
                "strides": [choose_option([1, 2])] * (rank - 2),
            }
            weights = [choose_option([1, 3, 5]), shape[1], *window["kernel_shape"]]
            window["auto_pad"] = choose_option(["SAME_UPPER", "SAME_LOWER"])
            yield from [lambda: ("Conv", [x, self.add_random_tensor(weights, dtype)], window)] * 2

    def is_specified(self, op, operands, attrs, results):
        """Return whether the ONNX specification, and not the implementation, determines `results`."""
        arrays = [self.values[name] for name in operands if name]
        floats = [array for array in arrays if array.dtype.kind == "f"]
        is_finite = all(np.isfinite(array).all() for array in floats)
        if op == "Cast" and results[0].dtype.kind in "iu" and floats:
            return is_finite and np.array_equal(np.trunc(arrays[0]), results[0])
        # onnxruntime's integer reductions saturate, have no identity, and choose how to round a mean.
        if op.startswith("Reduce") and not floats:
            return op != "ReduceMean" and arrays[0].size and np.abs(arrays[0].astype(float)).max() < 999
        if op == "Clip":
            return all(np.isfinite(bound).all() for bound in floats[1:]) and (is_finite or all(operands))
        return (is_finite or op not in NAN_UNSPECIFIED_OPS) and (op != "ReduceMean" or arrays[0].size)

    def add_random_node(self):
        names = [name for name in self.values if name not in self.constants or self.random.random() < 0.1]
        x = self.choose_option(names[-2:] if self.random.random() < 0.7 else names)
        op, operands, attrs = self.choose_option(list(self.iter_node_factories(x)))()
        outputs = [self.generate_name(), self.generate_name() + "'"][: 1 + (op == "Split")]
        node = make_onnx_node(op, operands, outputs, **attrs)
        node_inputs = {name: self.values[name] for name in operands if name}
        try:
            single_node_model = make_onnx_model([node], node_inputs, outputs=outputs, opset=self.opset)
            results = list(run_onnxruntime(single_node_model, node_inputs).values())
            onnx.shape_inference.infer_shapes(
                make_onnx_model([node], {}, node_inputs, outputs, self.opset), True, True
            )
        except Exception:
            return
        is_data_movement = op in (
            "Identity",
            "Neg",
            "Transpose",
            "Reshape",
            "Slice",
            "Concat",
            "Split",
            "Gather",
            "Tile",
        )
        if (not is_data_movement and self.rounded & set(operands)) or not self.is_specified(
            op, operands, attrs, results
        ):
            return
        if max(result.size for result in results) > 20_000:
            return
        self.nodes.append(node)
        self.values |= dict(zip(outputs, results))
        for name, result in zip(outputs, results):
            finite = result[np.isfinite(result)].astype(float)
            is_exact = (finite * 16 % 1 == 0).all() and (np.abs(finite) < 32).all()
            is_transcendental = op in (
                "Tanh",
                "Sigmoid",
                "Exp",
                "Sqrt",
                "Erf",
                "Softplus",
                "Softmax",
                "LogSoftmax",
            )
            if result.dtype.kind == "f" and (
                is_transcendental or not is_exact or self.rounded & set(operands)
            ):
                self.rounded.add(name)

    def build_model(self):
        node_outputs = [name for node in self.nodes for name in node.output]
        outputs = [
            name for name in [*node_outputs, *self.inputs] if self.random.random() < 0.2
        ] + node_outputs[-1:]
        outputs = list(dict.fromkeys(self.random.permutation(outputs).tolist()))
        return make_onnx_model(self.nodes, self.inputs, self.constants, outputs, self.opset)


@given(st.integers(0, 2**32))
def test_every_form_of_a_random_model_agrees_with_onnxruntime(seed):
    generator = ModelGenerator(seed)
    for _ in range(generator.choose_option([4, 10, 20])):
        generator.add_random_node()
    assume(generator.nodes)
    proto, inputs = generator.build_model(), generator.inputs
    expected, graph = run_onnxruntime(proto, inputs), wb.load(proto)
    result = wb.optimize(graph, budget=0)
    saved = wb.to_onnx(result.graph)
    assert_outputs_close(wb.run(graph, inputs, "reference"), expected)
    assert_outputs_close(wb.run(graph, inputs), expected)
    assert_outputs_close(run_onnxruntime(saved, inputs), expected)
    assert_outputs_close(wb.run(wb.load(saved), inputs), expected)
    verification = wb.verify(result, inputs=inputs)
    if any(y.size and y.dtype.kind == "f" and not np.isfinite(y).any() for y in expected.values()):
        # An output with no finite element turns a pass into an inconclusive result.
        assert verification.ok or (verification.inconclusive and not verification.mismatch)
    else:
        assert verification.ok
    assert all(wb.verify_steps(result, inputs))
