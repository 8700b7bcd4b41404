"""`optimize` stores a weight that several nodes read once, and its other forms cost nothing at run time."""

import pytest

import workbench as wb
from tests.support.oracle import assert_outputs_close, list_ops, make_random_array, run_onnxruntime

SIZE = 96


def multiply_by_copy(make_copy, dtype="float32"):
    def build(b):
        table = b.constant(make_random_array(4 * SIZE, SIZE, dtype=dtype))
        embedded = b.cast(b.gather(table, b.input("ids", (8,), "int64")), to="float32")
        return b.matmul(embedded, make_copy(b, table))

    return build


def scale_two_convs(b):
    x, weights = b.input("x", (1, 32, 4, 4)), b.constant(make_random_array(32, 32, 3, 3))
    for seed in range(2):
        x = b.relu(b.mul(b.conv(x, weights, pads=1), make_random_array(32, 1, 1, seed=seed)))
    return x


def share_weight_of_one_sibling(b):
    x, weights = b.input("x", (2, SIZE)), b.constant(make_random_array(SIZE, SIZE))
    return b.matmul(b.mul(b.matmul(x, weights), b.matmul(x, make_random_array(SIZE, SIZE, seed=1))), weights)


BUILDERS = {
    "transposed": multiply_by_copy(lambda b, table: b.transpose(table, perm=(1, 0))),
    "reshaped": multiply_by_copy(lambda b, table: b.reshape(table, shape=(SIZE, -1))),
    "scaled": multiply_by_copy(lambda b, table: b.transpose(b.mul(table, 0.5), perm=(1, 0))),
    "cast": multiply_by_copy(
        lambda b, table: b.transpose(b.cast(table, to="float32"), perm=(1, 0)), "float16"
    ),
    "two convs": scale_two_convs,
    "sibling matmuls": share_weight_of_one_sibling,
}


def build_graph(name):
    b = wb.GraphBuilder()
    return b.build(y=BUILDERS[name](b))


def count_weight_bytes(graph):
    return sum(tensor.ByteSize() for tensor in wb.to_onnx(graph).graph.initializer)


@pytest.mark.parametrize("backend", ["cpu", "cuda", "onnxruntime"])
@pytest.mark.parametrize("name", BUILDERS)
def test_shared_weight_is_saved_once(name, backend):
    graph = build_graph(name)
    optimized, inputs = wb.optimize(graph, backend=backend, budget=0).graph, wb.sample_inputs(graph)
    assert count_weight_bytes(optimized) < 1.05 * count_weight_bytes(graph)
    assert_outputs_close(wb.run(optimized, inputs), run_onnxruntime(wb.to_onnx(graph), inputs))


def test_horizontal_fusion_does_not_copy_a_shared_weight():
    graph = build_graph("sibling matmuls")
    merged = [result.graph for result in wb.mutate(graph, node=graph.nodes[0].name)]
    assert any("Split" in list_ops(candidate) for candidate in merged)
    assert max(map(count_weight_bytes, merged)) < 1.05 * count_weight_bytes(graph)


@pytest.mark.parametrize("name", ["transposed", "reshaped", "scaled", "cast"])
def test_copy_of_a_shared_weight_is_packed_at_compile_time(name):
    kernels = wb.compile(wb.optimize(build_graph(name), budget=0).graph).kernels
    assert "packed weights" in kernels[-1].detail
    assert sum(kernel.bytes for kernel in kernels[:-1]) < 4 * SIZE * SIZE


def test_disjoint_slices_of_one_weight_are_folded():
    b = wb.GraphBuilder()
    x, weights = b.input("x", (2, SIZE)), b.constant(make_random_array(2 * SIZE, SIZE))
    for start in (0, SIZE):
        x = b.matmul(x, b.slice(weights, starts=[start], ends=[start + SIZE]))
    assert list_ops(wb.optimize(b.build(x), budget=0).graph) == ["MatMul", "MatMul"]
