"""Timing tables, regret and fitting, on simulated machines with known times."""

import math

import numpy as np
import pandas as pd
import pytest

from tests.support.workloads.decision_trees import draw_gemm_shapes, simulate_timings
from workbench import heuristics as mlgo
from workbench.heuristics import Branch, Heuristics, Key, NativeConfig, ReshapedOnlyRhsConfig, Timings, Tree
from workbench.support.errors import WorkbenchError

SHAPES = draw_gemm_shapes(200, 0).tolist()
TYPE, NATIVE, ONLY_RHS, _ = mlgo.KINDS
SMALL, LARGE = NativeConfig(2, 4, 4), NativeConfig(8, 4, 4)
PACKED = ReshapedOnlyRhsConfig(4, 8, 4, 2, transpose_rhs=True)

CSV = """\
m,n,k,gemm_type,m0,n0,k0,h0,transpose_rhs,time (ms)
8,1024,32,native,2,4,4,,,0.5
8,1024,32,native,8,4,4,,,2.125
8,1024,32,reshaped-only-rhs,4,8,4,2,1,1
64,16,32,native,2,4,4,,,6
64,16,32,native,8,4,4,,,
64,16,32,reshaped-only-rhs,4,8,4,2,1,1.5
"""
ROWS = [
    ((8, 1024, 32, 1), SMALL, 0.0005),
    ((8, 1024, 32, 1), LARGE, 0.002125),
    ((8, 1024, 32, 1), PACKED, 0.001),
    ((64, 16, 32, 1), SMALL, 0.006),
    ((64, 16, 32, 1), PACKED, 0.0015),
]
TWO_RUNS = "m,n,k,m0,n0,k0,seconds,{}\n8,8,8,2,4,4,1,a\n{},8,8,2,4,4,3,b\n"


def round_rows(timings):
    return [(shape, config, round(seconds, 12)) for shape, config, seconds in timings]


@pytest.fixture
def read_rows(tmp_path):
    def read_rows(text, **options):
        (tmp_path / "times.csv").write_bytes(text.encode())
        return round_rows(Timings.read_csv(tmp_path / "times.csv", **options))

    return read_rows


def make_heuristics(**trees):
    kinds = {"packing": TYPE, "native": NATIVE, "packed": ONLY_RHS}
    result = Heuristics(ip_type="cpu")
    for name, nodes in trees.items():
        result = result.with_tree(Tree(Key(kinds[name], "g76", "f32"), nodes))
    return result


def make_timings(compute_seconds, configs=(SMALL, LARGE), shapes=SHAPES):
    return Timings.from_rows(
        (shape, config, compute_seconds(shape[0], config)) for shape in shapes for config in configs
    )


def choose_configs(heuristics, *row_counts):
    return [heuristics.choose(target="g76", dtype="f32", m=m, n=200, k=200).config for m in row_counts]


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        "sep=;\n" + CSV.replace(",", ";").replace(".", ",").replace("1024", "1.024"),
        "Timings, March\n\n" + CSV.replace(",", "\t") + "\t\t\n",
        CSV.upper().replace(",", ", "),
        CSV.replace("1024", '"1,024"').replace(",2,1,", ",2.0,TRUE,").replace(",\n", ",N/A\n"),
        CSV.replace("gemm_type,", "").replace("native,", "").replace("reshaped-only-rhs,", ""),
        CSV + CSV,
    ],
    ids=range(9),
)
def test_csv_dialects_give_the_same_rows(read_rows, text):
    assert read_rows(text) == ROWS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "line 1: The file is empty"),
        (CSV.splitlines()[0], "no timings"),
        (CSV.replace("m0", "rows"), "line 1: No column is named 'm0'"),
        (CSV.replace("h0", "seconds"), "line 1: Both 'seconds' and 'time"),
        (CSV.replace("0.5", "0,5"), "line 2: There are more cells"),
        (CSV.replace("0.5", "0"), "line 2: The time '0' is not above 0"),
        (CSV.replace("0.5", "failed"), "line 2: The time 'failed' is not a number"),
        (CSV.replace("64,", "6.4,"), "line 5: m must be an integer"),
        (CSV.replace("native", "nativ"), "line 2: .* Did you mean 'native'"),
        ("m;n;k;m0;n0;k0;us\n8;8;8;2;4;4;1,234", "line 2: '1,234' may have decimals or thousands"),
        (TWO_RUNS.format("unroll", 8), "line 2 and line 3 time the same case but differ in 'unroll'"),
        (TWO_RUNS.format("device", 9), "line 2 and line 3 differ in 'device'"),
    ],
    ids=range(12),
)
def test_invalid_or_ambiguous_tables_name_the_cause(read_rows, text, cause):
    with pytest.raises(WorkbenchError, match=rf"times\.csv: .*{cause}"):
        read_rows(text)


def test_options_resolve_ambiguity(read_rows):
    assert read_rows(CSV.replace("m0", "Tile rows"), columns={"m0": "tile rows"}) == ROWS
    measurement = (8, 8, 8, 1), SMALL
    assert read_rows("m;n;k;m0;n0;us\n8;8;8;2;4;1,234", decimal=",", fixed={"k0": 4}) == [
        (*measurement, 1.234e-6)
    ]
    assert read_rows(TWO_RUNS.format("run", 8), ignore=["run"]) == [(*measurement, 2)]
    assert read_rows(TWO_RUNS.format("device", 8), where={"device": "b"}) == [(*measurement, 3)]


def test_frames_and_saved_tables(tmp_path):
    Timings.from_rows(ROWS).save(tmp_path / "saved.csv")
    assert list(Timings.read_csv(tmp_path / "saved.csv")) == ROWS
    frame = pd.read_csv(tmp_path / "saved.csv")
    for variant in frame, frame.convert_dtypes(), frame.set_index(["m", "n", "k"]):
        assert round_rows(Timings.from_frame(variant)) == ROWS


def test_regret_equals_known_values():
    timings = Timings.from_rows(ROWS)
    by_rows = {0: Branch("m", "<", 32, 1, 2), 1: "reshaped-only-rhs", 2: "native"}
    heuristics = make_heuristics(packing=by_rows, native={0: SMALL}, packed={0: PACKED})
    score = mlgo.regret(heuristics, timings, target="g76")
    assert (score.geometric_mean, score.worst, score.lost_seconds) == pytest.approx((math.sqrt(8), 4, 0.005))
    heuristics = heuristics.with_leaf((NATIVE, "g76", "f32"), 0, LARGE)
    for kind, ratios in (None, [2, math.nan]), (NATIVE, [4.25, math.nan]), (TYPE, [2, 4]):
        np.testing.assert_allclose(mlgo.regret(heuristics, timings, target="g76", kind=kind).ratios, ratios)
    assert "1 with an unmeasured choice" in repr(mlgo.regret(heuristics, timings, target="g76"))
    assert mlgo.best_single(timings) == PACKED


def test_fit_minimizes_time_rather_than_misclassifications():
    # SMALL is the fastest on four shapes in five, by 1%, and otherwise takes twice as long.
    rng = np.random.default_rng(0)
    timings = make_timings(lambda m, config: 1 if config == LARGE else rng.choice([0.99, 2], p=[0.8, 0.2]))
    assert mlgo.fit(timings, target="g76", min_gain=0.01).tree(NATIVE, "g76", "f32").nodes == {0: LARGE}


def test_unmeasured_is_neither_fast_nor_slow():
    # LARGE is the fastest wherever it was timed, which is on small shapes only.
    timings = make_timings(lambda m, config: 1.2 if config == SMALL else 1 if m < 30 else math.nan)
    assert choose_configs(mlgo.fit(timings, target="g76"), 4, 1000) == [LARGE, SMALL]
    rng = np.random.default_rng(0)
    timings = make_timings(
        lambda m, config: 1.2 if config == SMALL else rng.choice([1, math.nan], p=[0.4, 0.6])
    )
    assert choose_configs(mlgo.fit(timings, target="g76"), 4, 1000) == [LARGE, LARGE]


@pytest.mark.parametrize(("unmeasured", "max_regret"), [(0, 1.05), (0.7, 1.06)])
def test_fit_generalizes_from_noisy_timings(unmeasured, max_regret):
    fitted = mlgo.fit(simulate_timings(300, 7, 0.05, unmeasured), target="avx2")
    loaded = Heuristics.parse(fitted.dumps())
    assert (loaded, loaded.departures) == (fitted, ())
    held_out = simulate_timings(300, 8)
    selected = [
        loaded.choose(target="avx2", dtype="f32", m=m, n=n, k=k).config for m, n, k, _ in held_out.shapes
    ]
    ratios = [
        times[held_out.configs.index(config)] / times.min()
        for config, times in zip(selected, held_out.seconds)
    ]
    score = mlgo.regret(loaded, held_out, target="avx2").geometric_mean
    assert score == pytest.approx(np.exp(np.log(ratios).mean()))
    assert score < max_regret < 1.2 < mlgo.regret_of(mlgo.best_single(held_out), held_out).geometric_mean


def test_refitting_some_trees_keeps_the_rest():
    timings = make_timings(
        lambda m, config: {SMALL: 1 + m / 50, LARGE: 0.9, PACKED: 2}[config], (SMALL, LARGE, PACKED)
    )
    base = make_heuristics(packing={0: "reshaped-only-rhs"}, native={0: SMALL}, packed={0: PACKED})
    refitted = mlgo.fit(timings, target="g76", base=base, kinds=[TYPE])
    assert (refitted.trees[1:], refitted.ip_type) == (base.trees[1:], "cpu")
    # Native would always be the fastest with LARGE, but the tree that is kept selects SMALL.
    assert choose_configs(refitted, 30, 80) == [SMALL, PACKED]
    assert choose_configs(mlgo.fit(timings, target="g76", base=base), 30, 80) == [LARGE, LARGE]
    native_timings = make_timings(lambda m, config: 1 / config.m0)
    assert mlgo.fit(native_timings, target="g76", base=base) == base.with_leaf(
        (NATIVE, "g76", "f32"), 0, LARGE
    )
    with pytest.raises(WorkbenchError, match=f"No timing is of {ONLY_RHS}"):
        mlgo.fit(native_timings, target="g76", kinds=[ONLY_RHS])


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_a_tiny_table_is_fitted_exactly(count):
    timings = Timings.from_rows(ROWS[:count])
    assert mlgo.regret(mlgo.fit(timings, target="g76"), timings, target="g76").worst == 1


def test_a_split_shares_no_shape():
    timings = make_timings(lambda m, config: m * config.m0)
    training, held_out = timings.split(50)
    assert len(held_out) == 50
    assert sorted([*training, *held_out]) == list(timings)
    assert not {shape for shape, _, _ in training} & {shape for shape, _, _ in held_out}
