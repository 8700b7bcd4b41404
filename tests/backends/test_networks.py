"""Real networks, end to end, against onnxruntime on the original file."""

import numpy as np
import pytest

import workbench as wb
from tests.support.oracle import assert_outputs_close, list_ops, run_onnxruntime
from tests.support.workloads import networks


@pytest.mark.parametrize("name", networks.NETWORKS)
def test_network(name, tmp_path):
    model, dims = networks.load_network(name)
    result = wb.optimize(wb.load(model, dims=dims), budget=0)
    program = wb.compile(result.graph, threads=2)
    assert {kernel.kind for kernel in program.kernels} <= {"contraction", "reduction", "map"}
    assert not {"BatchNormalization", "Shape", "Dropout"} & set(list_ops(result.graph))

    inputs = wb.sample_inputs(result.graph)
    expected = run_onnxruntime(model, inputs)
    assert_outputs_close(program(inputs), expected, 2e-4)
    wb.save(result.graph, tmp_path / "fast.onnx")
    assert_outputs_close(run_onnxruntime(tmp_path / "fast.onnx", inputs), expected, 2e-4)

    # The checks above are only sensitive if another input changes the output by far more than the tolerance.
    other_outputs = program(wb.sample_inputs(result.graph, seed=1))
    for key, array in expected.items():
        assert np.abs(other_outputs[key] - array).max() > 20 * 2e-4 * np.abs(array).max()


SMALL_ARGUMENTS = {
    "transformer": {"length": 9, "width": 24, "heads": 3, "layers": 2},
    "dcgan": {},
    "masked_where": {},
}


@pytest.mark.parametrize("name", wb.examples.EXAMPLES)
def test_example(name):
    graph = getattr(wb.examples, name)(**SMALL_ARGUMENTS.get(name, {"size": 33}))
    inputs = wb.sample_inputs(graph)
    expected = run_onnxruntime(wb.to_onnx(graph), inputs)
    assert all(0.01 < np.abs(array).max() < 1000 for array in expected.values())
    assert_outputs_close(wb.run(wb.optimize(graph).graph, inputs, "reference"), expected)
