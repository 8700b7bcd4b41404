"""Forms that the search chose for generated kernels are saved as the operators that they replaced."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.support.oracle import assert_outputs_close, list_ops, make_random_array, run_onnxruntime
from workbench.graph.history import replay_steps
from workbench.graph.ir import make_constant
from workbench.graph.portable import restore_portable_nodes


@pytest.fixture(scope="module")
def result():
    b, weights = wb.GraphBuilder(), make_random_array(32, 32, 3, 3) / 16
    x = b.relu(b.conv(b.input("x", (1, 32, 40, 40)), weights, make_random_array(32), pads=1))
    result = wb.optimize(b.build(y=b.conv(x, -weights, pads=1)), budget=0)
    assert list_ops(result.graph).count("MatMul") == 2
    return result


def test_the_original_operators_and_weights_are_restored(result):
    restored, inputs = restore_portable_nodes(result.graph), wb.sample_inputs(result.original)
    assert list_ops(restored) == ["Conv", "Relu", "Conv"] and restored.constants == result.original.constants
    assert_outputs_close(
        run_onnxruntime(wb.to_onnx(restored), inputs), run_onnxruntime(wb.to_onnx(result.original), inputs)
    )


def test_a_form_is_restored_after_a_second_search_a_replay_or_pickling(result):
    graphs = [wb.optimize(result.graph, budget=0).graph, pickle.loads(pickle.dumps(result.graph))]
    graphs.append(replay_steps(result.original, result.steps))
    assert [list_ops(restore_portable_nodes(graph)) for graph in graphs] == [["Conv", "Relu", "Conv"]] * 3


def test_a_modified_form_is_not_restored(result):
    matmul = next(node for node in result.graph.nodes if node.op == "MatMul")
    (weights,) = (tensor for tensor in matmul.inputs if tensor.is_constant)
    changed = matmul.replace_inputs({weights: make_constant(weights.name, weights.value * np.float32(2))})
    graph = replace(
        result.graph, nodes=tuple(changed if node is matmul else node for node in result.graph.nodes)
    )
    restored, inputs = restore_portable_nodes(graph), wb.sample_inputs(graph)
    assert list_ops(restored).count("Conv") == 1
    assert_outputs_close(wb.run(restored, inputs, "reference"), wb.run(graph, inputs, "reference"))


def test_a_subgraph_of_a_form_keeps_its_live_nodes(result):
    first, matmul, last = result.graph.nodes[:3]
    tail = result.graph.extract_subgraph([matmul, last], last.outputs)
    assert list_ops(restore_portable_nodes(tail)) == ["MatMul", "MemBound"]
    exposed = result.graph.extract_subgraph([first, matmul, last], [*matmul.outputs, *last.outputs])
    assert list_ops(restore_portable_nodes(exposed)) == ["MemBound", "MatMul", "Conv"]


def test_a_mutate_result_is_not_restored(result):
    derived = wb.mutate(result.original)[1].graph
    assert restore_portable_nodes(derived) is derived
