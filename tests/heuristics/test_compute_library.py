"""The trees and leaves that Arm Compute Library uses on a GPU, and that `fit` writes no others."""

from itertools import product

import pytest

from workbench.heuristics import (
    KINDS,
    Heuristics,
    Key,
    NativeConfig,
    ReshapedConfig,
    ReshapedOnlyRhsConfig,
    Timings,
    Tree,
    findings,
    fit,
    gpu_objection,
)
from workbench.support.errors import WorkbenchError

TYPE, NATIVE, ONLY_RHS, RESHAPED = KINDS
SHAPES = list(product((1, 8, 64), (16, 256), (32,)))


@pytest.mark.parametrize(
    ("config", "dtype", "field", "expected"),
    [
        (NativeConfig(4, 4, 4), "qasymm8", "m0", range(1, 9)),
        (NativeConfig(4, 4, 4), "qasymm8", "n0", [1, 2, 3, 4, 8, 16]),
        (NativeConfig(4, 4, 4), "qasymm8", "k0", [1, 2, 3, 4, 8, 16]),
        (ReshapedOnlyRhsConfig(4, 4, 4), "f32", "m0", range(1, 9)),
        (ReshapedOnlyRhsConfig(4, 4, 4), "f32", "n0", [2, 3, 4, 8, 16]),
        (ReshapedOnlyRhsConfig(4, 4, 4), "f16", "k0", [2, 3, 4, 8, 16]),
        (ReshapedOnlyRhsConfig(4, 4, 4), "f32", "h0", range(33)),
        (ReshapedOnlyRhsConfig(4, 4, 2, export_cl_image=True), "f32", "n0", [4, 8, 16]),
        (ReshapedOnlyRhsConfig(4, 2, 4, transpose_rhs=True, export_cl_image=True), "f32", "k0", [4, 8, 16]),
        (ReshapedOnlyRhsConfig(4, 4, 4, transpose_rhs=True), "qasymm8", "n0", [1, 2, 3, 4, 8, 16]),
        (ReshapedOnlyRhsConfig(4, 4, 4, transpose_rhs=True), "qasymm8", "k0", [2, 3, 4, 8, 16]),
        (ReshapedOnlyRhsConfig(4, 4, 4, export_cl_image=True), "qasymm8", "n0", []),
        (ReshapedConfig(4, 4, 4), "f32", "m0", [2, 3, 4, 8]),
        (ReshapedConfig(4, 4, 4, transpose_rhs=True), "f32", "m0", range(2, 9)),
        (ReshapedConfig(4, 4, 4), "f32", "n0", [1, 2, 3, 4, 8, 16]),
        (ReshapedConfig(4, 4, 4), "f32", "k0", [1, 2, 3, 4, 8, 16]),
        (ReshapedConfig(4, 4, 4, transpose_rhs=True), "f32", "k0", [2, 3, 4, 8, 16]),
        (ReshapedConfig(4, 4, 4), "f32", "v0", range(33)),
    ],
)
def test_accepted_values_of_each_field(config, dtype, field, expected):
    accepted = [value for value in range(33) if not gpu_objection(config._replace(**{field: value}), dtype)]
    assert accepted == list(expected)


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ((TYPE, "g76", "f16"), "native", ["ignored"]),
        ((TYPE, "g76", "f16"), "reshaped", []),
        ((TYPE, "g76", "qasymm8"), "native", []),
        ((TYPE, "g76", "qasymm8"), "reshaped", ["ignored"]),
        ((NATIVE, "g76", "f32"), NativeConfig(4, 4, 4), ["ignored"]),
        ((NATIVE, "g76", "qasymm8"), NativeConfig(4, 4, 4), []),
        ((RESHAPED, "g76", "qasymm8"), ReshapedConfig(4, 4, 4), ["ignored"]),
        ((RESHAPED, "g76", "f32"), ReshapedConfig(4, 4, 4, v0=0), ["assertion"]),
        ((ONLY_RHS, "g76", "qasymm8"), ReshapedOnlyRhsConfig(4, 4, 4, export_cl_image=True), ["rejected"]),
        ((TYPE, "Mali-G76", "f32"), "reshaped", ["target"]),
        ((TYPE, "g75", "f32"), "reshaped", ["target"]),
        ((TYPE, "g78ae", "f32"), "reshaped", []),
    ],
)
def test_findings_report_what_arm_ignores(key, value, expected):
    trees = (Tree(Key(*key), {0: value}),)
    assert [finding.problem for finding in findings(Heuristics(trees))] == expected
    assert findings(Heuristics(trees, ip_type="cpu")) == []


def make_timings(*configs):
    """Timings in which each of `configs` is faster than the next on every shape."""
    return Timings.from_rows(
        (shape, config, 1.0 + rank) for shape in SHAPES for rank, config in enumerate(configs)
    )


@pytest.mark.parametrize(("dtype", "expected_index"), [("f32", 3), ("qasymm8", 2)])
def test_fit_selects_the_fastest_configuration_that_arm_uses(dtype, expected_index):
    configs = [
        ReshapedOnlyRhsConfig(6, 32, 4),
        ReshapedConfig(4, 4, 4, v0=0),
        NativeConfig(4, 4, 4),
        ReshapedConfig(4, 4, 4),
        ReshapedOnlyRhsConfig(4, 4, 4, transpose_rhs=True),
    ]
    fitted = fit(make_timings(*configs), target="g76", dtype=dtype, ip_type="gpu")
    assert findings(fitted) == []
    assert fitted.choose(target="g76", dtype=dtype, m=8, n=16, k=32).config == configs[expected_index]


def test_refit_replaces_an_ignored_answer_and_adds_no_ignored_tree():
    base = Heuristics((Tree(Key(TYPE, "g76", "f32"), {0: "native"}),))
    timings = make_timings(NativeConfig(4, 4, 4), ReshapedConfig(4, 4, 4))
    assert findings(fit(timings, target="g76", base=base)) == []
    base = base.with_tree(Tree(Key(NATIVE, "g76", "f32"), {0: (1, 1, 1)}))
    refitted = fit(timings, target="g76", base=base, kinds=[TYPE, NATIVE])
    assert [tree.nodes[0] for tree in refitted.trees] == ["reshaped", (4, 4, 4)]


@pytest.mark.parametrize(
    ("configs", "options", "message"),
    [
        ([ReshapedConfig(4, 4, 4)], {"target": "Mali-G76"}, "Did you mean 'g76'"),
        ([NativeConfig(4, 4, 4)], {}, "native is not a valid answer for f32"),
        ([ReshapedConfig(1, 4, 4)], {}, "m0 is 1, not 2 to 8"),
        (
            [NativeConfig(4, 4, 4), ReshapedConfig(4, 4, 4)],
            {"kinds": [NATIVE]},
            "none of the measured native",
        ),
        ([NativeConfig(4, 4, 4)], {"kinds": [RESHAPED]}, f"No timing is of {RESHAPED}"),
    ],
)
def test_fit_raises_if_arm_would_use_nothing(configs, options, message):
    with pytest.raises(WorkbenchError, match=message):
        fit(make_timings(*configs), ip_type="gpu", **{"target": "g76"} | options)
