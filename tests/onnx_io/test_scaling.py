"""The time and memory to load, optimize and save a model grow no faster than its size, and nothing leaks."""

import gc
import pickle
import sys
import tracemalloc
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import workbench as wb
from tests.support.onnx_models import (
    MATRIX_INPUTS,
    make_two_layer_model,
)
from tests.support.oracle import (
    assert_outputs_close,
    check_model,
    make_onnx_node,
    make_random_array,
    run_onnxruntime,
)
from tests.support.workloads import large_models
from workbench.graph.lazy_constants import make_lazy_constant


def test_memory_does_not_grow_with_the_steps(tmp_path):
    proto = large_models.make_heavy_model(4, chain_length=12)
    inputs = {"t0": make_random_array(1, 512)}
    wb.optimize(wb.load(large_models.make_heavy_model(0.1)), budget=0)
    tracemalloc.start()
    try:
        result = wb.optimize(wb.load(proto), budget=0)
        wb.save(result.graph, tmp_path / "m.onnx")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(result.steps) > 48 and peak < 3 * (4 << 20)
    # Released constants are recomputed on demand.
    for graph in (result.graph_at(20), result.graph, pickle.loads(pickle.dumps(result)).graph_at(30)):
        assert_outputs_close(wb.run(graph, inputs, "reference"), run_onnxruntime(proto, inputs))
    assert all(wb.verify_steps(result))


def test_save_holds_one_lazy_constant_at_a_time(tmp_path):
    b, first = wb.GraphBuilder(), make_random_array(1 << 18)
    weights = [make_lazy_constant(f"w{k}", first * k, partial(np.multiply, first, k), ()) for k in range(16)]
    for weight in weights:
        weight.release_value()
    graph = replace(b.build(b.input("x", [1])), outputs=tuple(weights))
    tracemalloc.start()
    try:
        wb.save(graph, tmp_path / "m.onnx")
        retained_bytes, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert retained_bytes < first.nbytes and peak < 4 * first.nbytes
    saved = onnx.load(tmp_path / "m.onnx").graph.initializer
    np.testing.assert_array_equal([numpy_helper.to_array(t) for t in saved], [first * k for k in range(16)])


def test_long_chain_of_released_constants_needs_no_recursion():
    b = wb.GraphBuilder()
    w = b.constant(first := make_random_array(4096))
    for _ in range(1200):
        w = b.neg(w)
    result = wb.optimize(b.build(y=b.add(b.input("x", [4096]), w)), budget=0)
    (late_constant,) = result.steps[1196].replaced.values()
    np.testing.assert_array_equal(late_constant.value, -first)


@pytest.mark.parametrize("kind", large_models.KINDS)
def test_call_count_is_linear_in_node_count(kind):
    def count_calls(node_count):
        proto, call_count = large_models.make_long_model(kind, node_count), [0]
        sys.setprofile(lambda *_: call_count.__setitem__(0, call_count[0] + 1))
        try:
            wb.to_onnx(wb.optimize(wb.load(proto), budget=0).graph)
        finally:
            sys.setprofile(None)
        return call_count[0]

    count_calls(8)
    assert count_calls(400) < 4.6 * count_calls(100)


def test_rerunning_a_notebook_cell_leaks_no_objects():
    from workbench.backends.cpu.runtime.jit import JitLibrary
    from workbench.onnx_io.session import Session

    def count_live_objects():
        gc.collect()
        return sum(
            type(instance) in (JitLibrary, Session, wb.Graph, wb.Step) for instance in gc.get_objects()
        )

    def run_notebook_cell():
        proto = make_two_layer_model()
        proto.graph.node.append(make_onnx_node("Atan", ["y"], ["z"]))
        proto.graph.output[0].name = "z"
        assert wb.verify(wb.compile(check_model(proto, MATRIX_INPUTS, generated=False).graph)).ok

    run_notebook_cell()
    before = count_live_objects()
    for _ in range(3):
        run_notebook_cell()
    assert count_live_objects() <= before
