"""Integer division overflow wraps around in onnxruntime, instead of killing the process."""

import subprocess
import sys

import numpy as np
from onnx import TensorProto, helper

import workbench as wb
from tests.support.onnx_models import (
    make_subgraph,
)
from tests.support.oracle import (
    assert_outputs_close,
    make_onnx_model,
    make_onnx_node,
)
from tests.support.paths import ROOT


def check_division_overflow():
    for dtype, op, opset in [
        ("int32", "Div", 7),
        ("int64", "Div", 18),
        ("int32", "Mod", 11),
        ("int64", "Mod", 18),
    ]:
        minimum = np.iinfo(dtype).min
        inputs = {
            "a": np.array([minimum, 7, -9], dtype),
            "b": np.array([-1, -1, 3], dtype),
            "c": np.array(True),
        }
        outputs = {"y": np.array([minimum, -7, -3] if op == "Div" else [0, 0, 0], dtype)}
        body = [
            make_onnx_node("Identity", ["a"], ["p"]),
            make_onnx_node("Identity", ["b"], ["q"]),
            make_onnx_node(op, ["p", "q"], ["s"]),
            make_onnx_node("Identity", ["s"], ["r"]),
        ]
        branch = make_subgraph(body, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
        for node in (
            make_onnx_node(op, ["a", "b"], ["y"]),
            make_onnx_node("If", ["c"], ["y"], then_branch=branch, else_branch=branch),
        ):
            for constants in ({}, {"a": inputs["a"], "b": inputs["b"]}):
                runtime_inputs = {name: value for name, value in inputs.items() if name not in constants}
                graph = wb.load(make_onnx_model([node], runtime_inputs, constants, opset=opset))
                assert_outputs_close(wb.run(graph, runtime_inputs, "onnxruntime"), outputs)
                assert_outputs_close(
                    wb.run(wb.optimize(graph, budget=0).graph, runtime_inputs, "reference"), outputs
                )
    # ONNX infers no dtype after an operator of another domain.
    expand = [make_onnx_node("ExpandDims", [x, "axis"], [y], domain="com.microsoft") for x, y in ("ap", "bq")]
    branch = make_subgraph(
        [*expand, make_onnx_node("Div", ["p", "q"], ["s"]), make_onnx_node("Neg", ["s"], ["r"])],
        TensorProto.INT64,
    )
    node = make_onnx_node("If", ["c"], ["y"], then_branch=branch, else_branch=branch)
    graph = wb.load(make_onnx_model([node], inputs, {"axis": np.int32(0)}))
    assert wb.run(graph, inputs, "reference")["y"].tolist() == [[minimum, 7, 3]]


def test_minimum_integer_divided_by_minus_one_wraps_around():
    # In a subprocess, because a failure is a fatal signal.
    result = subprocess.run(
        [sys.executable, "-m", "tests.onnx_io.test_division_guards"], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    check_division_overflow()
