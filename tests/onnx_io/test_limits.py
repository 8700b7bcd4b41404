"""A model that exceeds a limit on memory, node count or run time is rejected with an error, or is left unfolded."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

import workbench as wb
from tests.support.onnx_models import (
    MATRIX_INPUTS,
    make_negating_loop_body,
)
from tests.support.oracle import (
    list_ops,
    make_int64_array,
    make_onnx_model,
    make_onnx_node,
)
from workbench.graph.nodes import MAX_NODES
from workbench.support import memory

requires_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="needs Linux's resource limits or named pipes"
)


@pytest.fixture
def one_gibibyte_available(monkeypatch):
    monkeypatch.setattr(memory, "get_available_bytes", lambda: 1 << 30)


@pytest.mark.parametrize("backend", ["cpu", "reference", "onnxruntime"])
def test_tensor_above_available_memory_loads_but_does_not_run(one_gibibyte_available, backend):
    nodes = [make_onnx_node("ConstantOfShape", ["s"], ["w"]), make_onnx_node("MatMul", ["x", "w"], ["y"])]
    graph = wb.optimize(
        wb.load(make_onnx_model(nodes, MATRIX_INPUTS, {"s": make_int64_array(40, 1 << 28)})), budget=0
    ).graph
    assert list_ops(graph) == ["ConstantOfShape", "MatMul"]
    with pytest.raises(wb.WorkbenchError, match=r"needs \d+\.\d GiB of memory, and at most 1\.0 is free"):
        wb.run(graph, MATRIX_INPUTS, backend)


@pytest.mark.parametrize(
    ("node", "constants"),
    [
        (make_onnx_node("Resize", ["x", "", "", "c"], ["y"]), make_int64_array(2, 1 << 33)),
        (make_onnx_node("Pad", ["x", "c"], ["y"], mode="reflect"), make_int64_array(0, 0, 0, 1 << 33)),
        (make_onnx_node("Expand", ["x", "c"], ["y"]), make_int64_array(0, 1 << 62, 1, 1)),
        (make_onnx_node("Split", ["x"], ["y"], axis=1, num_outputs=1 << 31), make_int64_array()),
    ],
)
def test_huge_parameter_is_rejected_before_allocation(one_gibibyte_available, node, constants):
    with pytest.raises(wb.WorkbenchError, match=rf"{node.op_type}.*(GiB of memory|limit is|parts)"):
        wb.load(make_onnx_model([node], MATRIX_INPUTS, {"c": constants}))


@requires_linux
def test_address_space_limit_is_respected():
    code = """if True:
        import resource, workbench as wb
        b = wb.GraphBuilder()
        graph = b.build(b.relu(b.expand(b.input("x", [1]), [1 << 28])))
        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, [mapped + (1 << 30)] * 2)
        wb.run(graph, wb.sample_inputs(graph), "reference", 1)
    """
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "WorkbenchError: Running 'graph' needs 2.0 GiB of memory" in error


def test_long_loop_on_constants_is_not_folded():
    body = make_negating_loop_body()
    constants = {"n": np.array(1 << 62), "go": np.array(True), "start": np.float32(1)}
    proto = make_onnx_model([make_onnx_node("Loop", list(constants), ["y"], body=body)], {}, constants)
    assert list_ops(wb.optimize(wb.load(proto), budget=0).graph) == ["Loop"]


def test_too_many_nodes():
    proto = make_onnx_model([], MATRIX_INPUTS, outputs=["x"])
    proto.graph.MergeFromString(
        onnx.GraphProto(node=[make_onnx_node("Relu", [], [])]).SerializeToString() * (MAX_NODES + 1)
    )
    with pytest.raises(wb.WorkbenchError, match="too many nodes; the limit is 200,000"):
        wb.load(proto)


@pytest.mark.parametrize(("last", "message"), [("Relu", "too many nodes"), ("f0", "are recursive")])
def test_exponential_or_recursive_inlining_is_rejected(last, message):
    proto = make_onnx_model([make_onnx_node("f0", ["x"], ["y"], domain="local")], MATRIX_INPUTS)
    proto.opset_import.append(helper.make_opsetid("local", 1))
    for level in range(40):
        callee, domain = (f"f{level + 1}", "local") if level < 39 else (last, "local" * (last == "f0"))
        body = [make_onnx_node(callee, [a], [b], domain=domain) for a, b in ("ab", "bc")]
        proto.functions.append(
            helper.make_function("local", f"f{level}", ["a"], ["c"], body, proto.opset_import)
        )
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.load(proto)
