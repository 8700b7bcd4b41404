"""Each optimization of the CPU scheduler, checked against onnxruntime or NumPy on several targets."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.support.oracle import assert_outputs_close, make_random_array, run_onnxruntime
from workbench.backends.cpu.runtime.program import CpuProgram
from workbench.expr.scalar import Piecewise
from workbench.expr.traverse import walk_postorder
from workbench.schedule import machine
from workbench.schedule.cpu import fusion_groups, nest_scheduler

# Small caches trigger reduction blocking and fusion groups on small tensors.
TARGETS = st.builds(
    lambda target, threads, cache: replace(target, threads=threads, cache_bytes=cache),
    st.sampled_from([machine.AVX2, machine.AVX512, machine.NEON]),
    st.integers(1, 3),
    st.sampled_from([8 << 10, 64 << 10, 1 << 20]),
)
SMALL_CACHE_TARGET = replace(machine.AVX512, cache_bytes=32 << 10, threads=2)


def build_graph(function, **shapes):
    b = wb.GraphBuilder()
    return b.build(y=function(b, *(b.input(name, shape) for name, shape in shapes.items())))


def compile_and_check(graph, target, original=None, tolerance=None):
    """Run `graph` twice on `target`, compare with onnxruntime on `original`, and return the program."""
    program, inputs = CpuProgram(graph, target), wb.sample_inputs(graph)
    expected = run_onnxruntime(wb.to_onnx(original or graph), inputs)
    for _ in range(2):
        assert_outputs_close(program(inputs), expected, tolerance)
    return program


def skips_padding(program):
    """Return whether a reduction keeps its padding guards, which become loop bounds, instead of reading a copy."""
    terms = (term for nest in program.schedule.nests for term in nest.computation.terms)
    return any(isinstance(node, Piecewise) for term in terms for node in walk_postorder(term))


def list_fusion_group_sizes(program):
    """Return the number of nests in each kernel that runs block by block."""
    nests = program.schedule.nests
    return [
        len(kernel.nest_indices) for kernel in program.kernels if nests[kernel.nest_indices[0]].group_loop
    ]


def generate_pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=20)
@given(
    TARGETS,
    generate_pairs(1, 15),
    generate_pairs(1, 5),
    generate_pairs(1, 2),
    generate_pairs(1, 3),
    st.lists(st.integers(0, 3), min_size=4, max_size=4),
    generate_pairs(1, 2),
)
def test_windows_that_skip_their_padding(target, image, kernel, strides, dilations, pads, counts):
    image = [max(n, (k - 1) * d + 1) for n, k, d in zip(image, kernel, dilations)]
    weights = make_random_array(37 * counts[1], 12, *kernel)
    attrs = {"strides": strides, "dilations": dilations, "pads": pads}
    compile_and_check(
        build_graph(lambda b, x: b.relu(b.conv(x, weights, **attrs)), x=(counts[0], 12, *image)), target
    )


@pytest.mark.parametrize("size", [1, 7])
def test_infinite_weight_is_multiplied_with_padding(size):
    weights = make_random_array(32, 4, 3, 3)
    weights[5, 1, 0, 0] = np.inf
    graph, x = (
        build_graph(lambda b, x: b.conv(x, weights, pads=1), x=(1, 4, size, size)),
        {"x": make_random_array(1, 4, size, size)},
    )
    actual = wb.run(graph, x)
    assert np.isnan(actual["y"][0, 5, 0, 0])
    assert_outputs_close(actual, run_onnxruntime(wb.to_onnx(graph), x))


def test_a_long_sum_with_padding_runs_in_blocks_and_needs_no_copy():
    graph = build_graph(
        lambda b, x: b.conv(x, make_random_array(64, 48, 3, 3), make_random_array(64), pads=1),
        x=(1, 48, 7, 7),
    )
    program = compile_and_check(graph, SMALL_CACHE_TARGET)
    assert program.schedule.nests[0].has_write_cache
    assert skips_padding(program) and len(wb.compile(graph).kernels) == 1


@settings(max_examples=15)
@given(TARGETS, st.integers(1, 70), st.integers(1, 100), st.sampled_from([96, 250, 257]))
def test_gemm_with_blocked_reduction(target, m, n, k):
    compile_and_check(
        build_graph(lambda b, x: b.add(b.matmul(x, make_random_array(k, n)), make_random_array(n)), x=(m, k)),
        target,
    )


def apply_winograd(graph, choice=0):
    derived = wb.mutate(graph, rules=[])[0]
    while parity := [
        move for move in derived.moves() if move.family == "groups" or move.rule.name == "parity_split"
    ]:
        derived = derived.apply(parity[0])
    moves = [move for move in derived.moves() if move.rule.name == "winograd"]
    rules = [*derived.rules, moves[choice % len(moves)].entry, 8, 8, 6, 90]
    return wb.mutate(graph, rules=rules)[1]


@settings(max_examples=10)
@given(
    TARGETS,
    generate_pairs(5, 19),
    generate_pairs(2, 3),
    st.integers(0, 2),
    st.sampled_from([3, 16, 20]),
    st.integers(0, 3),
    st.booleans(),
    st.booleans(),
)
def test_winograd_keeps_the_values(target, image, kernel, pads, channels, choice, transposed, has_neighbors):
    def build_network(b, x):
        x = b.relu(x) if has_neighbors else x
        if transposed:
            y = b.conv_transpose(
                x,
                make_random_array(channels, 17, kernel[0] + 1, 4),
                make_random_array(17),
                strides=2,
                pads=pads,
            )
        else:
            y = b.conv(x, make_random_array(17, channels, *kernel), make_random_array(17), pads=pads)
        return (
            b.max_pool(b.relu(b.add(y, make_random_array(*y.shape))), kernel_shape=2) if has_neighbors else y
        )

    graph = build_graph(build_network, x=(1 + choice % 2, channels, *image))
    compile_and_check(apply_winograd(graph, choice).graph, target, graph)


def test_winograd_is_a_recorded_step_that_verifies_and_saves():
    graph = build_graph(lambda b, x: b.conv(x, make_random_array(16, 16, 3, 3), pads=1), x=(1, 16, 14, 14))
    result, inputs = apply_winograd(graph, 3), wb.sample_inputs(graph)
    assert result.steps[0].rule == "winograd" and "36 products, not 144" in result.steps[0].reason
    assert "NaN" in result.steps[0].reason and all(wb.verify_steps(result))
    expected = run_onnxruntime(wb.to_onnx(graph), inputs)
    assert_outputs_close(run_onnxruntime(wb.to_onnx(result.graph), inputs), expected)
    assert_outputs_close(wb.run(wb.load(wb.to_onnx(result.graph)), inputs), expected)
    inputs["x"][0, 3, 5, 5] = np.inf
    is_wrongly_finite = np.isfinite(wb.run(result.graph, inputs)["y"]) & ~np.isfinite(
        run_onnxruntime(wb.to_onnx(graph), inputs)["y"]
    )
    assert not is_wrongly_finite.any()


def gather_band(b, width, dilation):
    """Return an array [batch, i, j, k] of the rows of `b` in the band of row i."""
    padded = np.pad(b, [(0, 0), (width * dilation,) * 2, (0, 0)])
    return padded[:, np.add.outer(np.arange(b.shape[1]), dilation * np.arange(2 * width + 1))]


@settings(max_examples=15)
@given(
    TARGETS,
    st.integers(1, 2),
    st.integers(16, 150),
    st.integers(1, 40),
    st.integers(6, 40),
    st.integers(1, 3),
)
def test_skewed_bands(target, batch, rows, depth, width, dilation):
    q, k = (make_random_array(batch, rows, depth, seed=seed) for seed in (0, 1))
    p = make_random_array(batch, rows, 2 * width + 1)
    b = wb.GraphBuilder()
    tensors = [b.input(name, array.shape) for name, array in zip("qkp", (q, k, p))]
    scores = b.add(b.g2bmm(tensors[0], tensors[1], width=width, dilation=dilation), tensors[2])
    graph = b.build(scores=scores, mixed=b.gbmm(tensors[2], tensors[1], dilation=dilation))
    band_rows = gather_band(k, width, dilation)
    expected = {
        "scores": np.einsum("bik,bijk->bij", q, band_rows) + p,
        "mixed": np.einsum("bij,bijk->bik", p, band_rows),
    }
    assert_outputs_close(CpuProgram(graph, target)({"q": q, "k": k, "p": p}), expected)


def test_band_needs_little_memory_and_keeps_infinity_local():
    b = wb.GraphBuilder()
    q, k = (b.input(name, (8, 10_000, 64)) for name in "qk")
    graph = b.build(b.g2bmm(q, k, width=1000, dilation=4))
    assert wb.compile(graph).plan.arena_bytes < 0.1 * graph.outputs[0].nbytes
    graph = build_graph(lambda b, p, v: b.gbmm(p, v), p=(1, 48, 13), v=(1, 48, 16))
    v = make_random_array(1, 48, 16)
    v[0, 20] = np.inf
    is_non_finite = ~np.isfinite(wb.run(graph, {"p": make_random_array(1, 48, 13), "v": v})["y"][0, :, 0])
    assert is_non_finite.nonzero()[0].tolist() == list(range(14, 27))


def build_attention(b, q, k, v):
    return b.matmul(b.softmax(b.mul(b.matmul(q, b.transpose(k, (0, 1, 3, 2))), 0.25)), v)


FUSIBLE_GRAPHS = {
    "softmax": lambda n: build_graph(lambda b, x: b.softmax(x), x=(3, 4 * n, 70)),
    "softmax across channels": lambda n: build_graph(
        lambda b, x: b.log_softmax(x, axis=1), x=(2, 9, 4 * n, 70)
    ),
    "layer norm": lambda n: build_graph(
        lambda b, x: b.layer_normalization(b.add(x, x), make_random_array(200)), x=(1, 4 * n, 200)
    ),
    "attention": lambda n: build_graph(build_attention, **dict.fromkeys("qkv", (1, 12, 3 * n, 16))),
    "two products": lambda n: build_graph(
        lambda b, x: b.matmul(b.relu(b.matmul(x, make_random_array(16, 40))), make_random_array(40, 16)),
        x=(96 * n, 16),
    ),
}


@pytest.mark.parametrize("name", FUSIBLE_GRAPHS)
def test_stages_run_block_by_block(name):
    assert list_fusion_group_sizes(
        compile_and_check(FUSIBLE_GRAPHS[name](12), replace(SMALL_CACHE_TARGET, cache_bytes=128 << 10))
    )


@settings(max_examples=20)
@given(TARGETS, st.sampled_from(list(FUSIBLE_GRAPHS)), st.integers(1, 13))
def test_fusion_groups_of_any_size(target, name, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fusion_groups, "_MIN_TENSOR_BYTES", 0)
        compile_and_check(FUSIBLE_GRAPHS[name](size), target)


def force_streaming(monkeypatch):
    monkeypatch.setattr(nest_scheduler, "MIN_STREAMED_BYTES", 0)
    monkeypatch.setattr(nest_scheduler, "MIN_PREFETCHED_BYTES", 0)


@pytest.mark.parametrize("shift", [0, 1, 4])
def test_streaming_stores_accept_any_alignment(monkeypatch, shift):
    force_streaming(monkeypatch)
    program, x = wb.compile(build_graph(lambda b, x: b.relu(x), x=(5, 301))), make_random_array(5, 301)
    out = {"y": np.zeros(x.size + 4, "float32")[shift:][: x.size].reshape(x.shape)}
    assert program.schedule.nests[0].is_streaming
    assert_outputs_close(program({"x": x}, out=out), {"y": np.maximum(x, 0)}, 0)


@settings(max_examples=15)
@given(TARGETS, st.sampled_from([1, 3, 16, 17, 48]), st.sampled_from([2, 16, 33, 64]), st.booleans())
def test_transposes_with_prefetch_and_streaming_stores(target, rows, columns, reverses_axes):
    with pytest.MonkeyPatch.context() as patch:
        force_streaming(patch)
        graph = build_graph(
            lambda b, x: b.transpose(x, (2, 1, 0) if reverses_axes else (0, 2, 1)), x=(2, rows, columns)
        )
        compile_and_check(graph, target, tolerance=0)


@settings(max_examples=10)
@given(
    TARGETS, generate_pairs(3, 15), st.sampled_from([3, 5, 7]), st.integers(1, 2), st.sampled_from([32, 37])
)
def test_depthwise_windows_on_small_images(target, image, size, stride, channels):
    weights = make_random_array(channels, 1, size, size)
    attrs = {"pads": size // 2, "strides": stride, "group": channels}
    graph = build_graph(lambda b, x: b.conv(b.relu(x), weights, **attrs), x=(1, channels, *image))
    program = compile_and_check(graph, target)
    if min(image) >= size:  # otherwise the reduction runs over the image and may read no padding
        assert skips_padding(program) == (graph.outputs[0].shape[-1] <= 8)


def test_five_point_winograd_is_a_candidate_where_its_tiles_fit():
    def list_winograd_labels(size):
        graph = build_graph(
            lambda b, x: b.conv(x, make_random_array(8, 8, 3, 3), pads=2, dilations=2), x=(1, 8, size, size)
        )
        return graph, [
            move.label for move in wb.mutate(graph, rules=[])[0].moves() if move.rule.name == "winograd"
        ]

    graph, candidate_labels = list_winograd_labels(6)
    assert "F(3×3, 3×3)" not in list_winograd_labels(8)[1]
    compile_and_check(
        apply_winograd(graph, candidate_labels.index("F(3×3, 3×3)")).graph, SMALL_CACHE_TARGET, graph
    )


def test_kernel_source_is_cached_per_nest(monkeypatch, tmp_path):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    graphs = [build_graph(lambda b, x, n=n: b.div(n, x), x=(40,)) for n in (0.0, -0.0, 2.0)]
    sources = [wb.source(graph) for graph in graphs]
    monkeypatch.setattr("workbench.backends.cpu.runtime.loading.emit_kernel", None)
    assert [wb.source(graph) for graph in graphs] == sources and len(set(sources)) == 3


def test_a_softmax_stays_one_kernel_where_a_whole_head_does_not_fit_in_cache():
    graph = build_graph(build_attention, **dict.fromkeys("qkv", (1, 2, 128, 16)))
    assert list_fusion_group_sizes(compile_and_check(graph, SMALL_CACHE_TARGET)).count(4) == 1


@pytest.mark.parametrize("tile", [(4, 32), (9, 16)])
def test_a_chosen_tile_still_skips_padding(tile):
    graph = build_graph(lambda b, x: b.conv(x, make_random_array(32, 24, 3, 3), pads=1), x=(1, 24, 7, 7))
    program, inputs = wb.compile(graph, tile=tile), wb.sample_inputs(graph)
    (nest,) = program.schedule.nests
    assert skips_padding(program) and not any("h_w" in loop.name for loop in nest.loops)
    assert [loop.extent for loop in nest.loops if loop.kind == "vectorized"] == [tile[1]]
    assert_outputs_close(program(inputs), run_onnxruntime(wb.to_onnx(graph), inputs))
