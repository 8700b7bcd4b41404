"""In a derived graph, an outlier reaches only the outputs that read it in the original."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.support.contractions import bands, build_band, build_convolution, convolutions
from tests.support.oracle import make_random_array, run_onnxruntime
from workbench.rewrite.engine import rewrite
from workbench.rewrite.search.tasks import TuningTask
from workbench.schedule.machine import AVX2

OUTLIERS = [np.nan, np.inf, -np.inf, -3.4e38, 1e6, -9999.0]


def make_inputs(graph):
    return {
        t.name: make_random_array(*t.shape, dtype=t.dtype, seed=seed) for seed, t in enumerate(graph.inputs)
    }


def assert_close(actual, reference):
    """Compare with a tolerance relative to each element. NaN and infinities must match."""
    np.testing.assert_allclose(actual, reference, rtol=1e-4, atol=2e-4)


def make_candidates(graph, backend):
    """Return the label and graph of every candidate that `optimize` may choose for the contraction in `graph`."""
    nodes = (next(node for node in graph.nodes if node.op != "Transpose"),)
    candidates = TuningTask(graph, [nodes], backend, AVX2).candidates
    return [
        (p.label, rewrite(graph, lambda workspace, p=p: p.apply(nodes, workspace)).graph) for p in candidates
    ]


def apply_winograd(graph, label):
    return wb.mutate(graph, [f"winograd: {label}", 8, 8, 6, 90])[1].graph


@settings(max_examples=settings.default.max_examples // 4)
@given(
    convolutions(dtypes=["float32"], ranks=(1, 1, 2)) | bands(["float32"]),
    st.sampled_from(["cpu", "onnxruntime"]),
    st.sampled_from([np.nan, np.inf, 1e6]),
    st.randoms(use_true_random=True),
)
def test_every_candidate_confines_an_outlier_in_any_input(graph, backend, outlier, random):
    candidates = make_candidates(graph, backend)
    for label, candidate in random.sample(candidates, min(len(candidates), 4)):
        for name in make_inputs(graph):
            inputs = make_inputs(graph)
            inputs[name].flat[random.randrange(inputs[name].size)] = outlier
            actual, reference = (wb.run(g, inputs, "reference")["y"] for g in (candidate, graph))
            np.testing.assert_allclose(actual, reference, rtol=1e-4, atol=2e-4, err_msg=label)


@pytest.mark.parametrize(
    ("label", "options"),
    [
        ("F(4×4, 3×3)", {}),
        ("F(2×2, 3×3)", {"dilations": 2, "batch": 2}),
        ("F(4, 3)", {"group": 1, "pads": 0}),
    ],
)
def test_winograd_confines_outliers_on_every_backend(label, options):
    graph = build_convolution((10, 13), (3, 3), 8, 16, bias=True, **options)
    derived = apply_winograd(graph, label)
    programs = [wb.compile(derived, backend) for backend in ("cpu", "reference", "onnxruntime")]
    for outlier in OUTLIERS:
        for index in [(0, 3, 5, 6), (0, slice(None), 0, 12), (-1, 0, slice(4, None), slice(7))]:
            inputs = make_inputs(graph)
            inputs["x"][index] = outlier
            is_outlier = np.zeros_like(inputs["x"])
            is_outlier[index] = np.nan
            is_compared = np.isfinite(wb.run(graph, {"x": is_outlier}, "reference")["y"]) | ~np.isfinite(
                outlier
            )
            reference = run_onnxruntime(wb.to_onnx(graph), inputs)["y"]
            for program in programs:
                assert_close(program(inputs)["y"][is_compared], reference[is_compared])


def test_window_of_zeros_next_to_an_outlier_yields_zero():
    graph = build_convolution((12, 12), (3, 3), 8, 8)
    x = np.zeros((1, 8, 12, 12), "float32")
    x[0, 1, 5, 5] = 1e6
    actual = wb.run(apply_winograd(graph, "F(4×4, 3×3)"), {"x": x})["y"]
    assert np.array_equal(actual != 0, wb.run(graph, {"x": x}, "reference")["y"] != 0)


def count_direct_outputs(weights, x):
    b = wb.GraphBuilder()
    derived = apply_winograd(b.build(y=b.conv(b.input("x", x.shape), weights, pads=1)), "F(4×4, 3×3)")
    (flags,) = (tensor for tensor in derived.tensors.values() if tensor.dtype == bool)
    return wb.run(derived.extract_subgraph(derived.nodes, [flags]), {"x": x}, "reference")[flags.name].sum()


def test_only_the_tile_of_an_outlier_takes_the_direct_sum():
    scales = np.logspace(-4, 4, 32, dtype="float32").reshape(32, 1, 1)
    x, weights = np.maximum(make_random_array(1, 32, 16, 16), 0) * scales, make_random_array(8, 32, 3, 3)
    x[..., :7, :9] = 0
    assert count_direct_outputs(weights / scales, x) == 0
    x[0, 0, 9, 9] = 1  # an outlier only for its own channel
    assert count_direct_outputs(weights / scales, x) == 16


@pytest.mark.parametrize("weight", [np.inf, np.nan, 1e6, -3e38])
def test_outlier_among_the_weights_disables_winograd(weight):
    weights, b = make_random_array(32, 32, 3, 3), wb.GraphBuilder()
    ordinary = b.conv(b.input("x", (1, 32, 40, 40)), weights.copy(), pads=1, name="ordinary")
    assert "MemBound" in {node.op for node in wb.optimize(b.build(ordinary), budget=0).graph.nodes}
    weights[1, 2, 0, 0] = weight
    graph = b.build(b.conv(ordinary, weights, pads=1, name="outlier"))
    assert wb.optimize(graph, budget=0).graph.node("outlier").op == "Conv"


@pytest.mark.parametrize(
    ("graph", "rules"),
    [
        (build_convolution((9, 8), (5, 5), 4, 16, bias=True), [9, 1, 1, 3, 2, 2, 5, 8, 8, 6, 6]),
        (build_convolution((5, 4), (3, 3), 4, 16, op="ConvTranspose", strides=2), [8, 8, 6, 90]),
        (build_convolution((9,), (5,), dtype="float16"), [9]),
    ],
)
def test_zero_weights_do_not_multiply_infinity_in_generated_code(graph, rules):
    inputs = make_inputs(graph)
    program = wb.compile(wb.mutate(graph, rules)[1].graph)
    for value in (1.0, np.inf, np.nan, 1.0):
        inputs["x"].flat[inputs["x"].size // 2] = value
        reference = wb.run(graph, inputs, "reference")["y"]
        np.testing.assert_allclose(program(inputs)["y"], reference, atol=100 * np.finfo(reference.dtype).eps)


def test_a_fallback_is_predicated_and_costs_nothing_in_the_plan():
    graph = build_convolution((12, 12), (5, 5), 16, 16, bias=True)
    for derived in (
        apply_winograd(graph, "F(2×2, 5×5)"),
        wb.mutate(graph, [9, 1, 1, 3, 2, 2, 5, 8, 8, 6, 6])[1].graph,
    ):
        assert [k.flops for k in wb.compile(derived).kernels if k.name.endswith("(fallback)")] == [0]


@pytest.mark.parametrize(
    "graph",
    [
        build_convolution((8, 8), (3, 3), 16, 16, op="ConvTranspose", strides=2),
        build_convolution((7, 7), (1, 7), 16, 16, constant=False),
        build_band("G2BMM", 41, 3, 4),
    ],
)
def test_other_backends_get_only_candidates_without_a_fallback(graph):
    candidates = make_candidates(graph, "cuda")
    assert candidates and not any(t.dtype == bool for _, g in candidates for t in g.tensors.values())
