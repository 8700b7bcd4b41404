"""The work of `optimize` on long chains and wide graphs, counted rather than timed, and its results there."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.support.oracle import assert_outputs_close, run_onnxruntime
from tests.support.workloads import large_models
from workbench.graph.ops import raster
from workbench.regions import Region
from workbench.regions.relocation import relocate_regions


def count_recorded_tensors(kind, node_count):
    """Return the number of tensor references that the steps of `optimize` hold."""
    steps = wb.optimize(wb.load(large_models.make_long_model(kind, node_count)), budget=0).steps
    return sum(len(node.inputs + node.outputs) for step in steps for node in step.removed + step.added)


def check_result(graph):
    result, inputs = wb.optimize(graph, budget=0), wb.sample_inputs(graph)
    expected_outputs = run_onnxruntime(wb.to_onnx(graph), inputs)
    assert_outputs_close(wb.run(result.graph, inputs, "reference"), expected_outputs)
    assert_outputs_close(run_onnxruntime(wb.to_onnx(result.graph), inputs), expected_outputs)
    return result


@pytest.mark.parametrize("kind", large_models.MOVEMENT_KINDS + large_models.WIDE_KINDS)
def test_values_are_unchanged(kind):
    check_result(wb.load(large_models.make_long_model(kind, 40)))


@pytest.mark.parametrize("kind", large_models.WIDE_KINDS)
def test_history_grows_linearly(kind):
    assert count_recorded_tensors(kind, 256) <= 4.2 * count_recorded_tensors(kind, 64)


def test_only_the_final_rasters_of_a_chain_are_defined(monkeypatch):
    invert, inverted_regions = raster._invert_region, []
    monkeypatch.setattr(
        raster, "_invert_region", lambda *args: inverted_regions.append(args) or invert(*args)
    )
    builder = wb.GraphBuilder()
    y = builder.input("x", (3, 7))
    for index in range(100):
        y = builder.concat(y, builder.input(f"x{index}", (3, 5)), axis=1)
    assert len(wb.optimize(builder.build(y), budget=0).graph.nodes) == 4
    assert len(inverted_regions) <= 101 + 3


@settings(max_examples=12)
@given(st.integers(0, 999))
def test_batched_replacements_keep_values(seed):
    rng, builder = np.random.default_rng(seed), wb.GraphBuilder()
    tensors = [builder.input("x", (2,))]
    for _ in range(60):  # chains of no-ops, duplicates and duplicates of no-ops, in any operand order
        operand = tensors[rng.integers(max(len(tensors) - 5, 0), len(tensors))]
        tensors.append(builder.op(["Identity", "Identity", "Neg", "Sin"][rng.integers(4)], operand))
    concat = builder.concat(*(tensors[index] for index in rng.permutation(len(tensors))), axis=0)
    result = check_result(builder.build([concat, tensors[rng.integers(1, len(tensors))]]))
    assert [node.op for node in result.graph.nodes].count("Identity") <= 1
    assert max(len(step.replaced) for step in result.steps) > 1 and all(wb.verify_steps(result))


def test_relocation_matches_numpy():
    rng, relocated_count = np.random.default_rng(0), 0
    for _ in range(500):
        shape = rng.integers(1, 5, 3)
        source, middle = np.arange(1, 65), np.zeros(shape.prod(), int)
        window = tuple(slice(rng.integers(size), None, rng.integers(1, 3)) for size in shape)
        written = middle.reshape(rng.permutation(shape))[window]
        source_view = source[: written.size].reshape(written.shape)[::-1]
        read = middle.reshape(shape).transpose(rng.permutation(3))[:: rng.choice([1, 1, 2, -1])]
        output = np.zeros((6, 6, 6), int)
        output_view = output[tuple(slice(1, 1 + size) for size in read.shape)]
        writer, reader = Region.from_views(source_view, written), Region.from_views(read, output_view)
        if (regions := relocate_regions([writer.canonical()], reader.canonical())) is None:
            continue
        written[...] = source_view
        output_view[...] = read
        actual = np.zeros(output.size, int)
        for region in regions:
            source_addresses, destination_addresses = region.list_addresses()
            actual[destination_addresses] = source[source_addresses]
        np.testing.assert_array_equal(actual, output.ravel())
        relocated_count += 1
    assert relocated_count > 100
