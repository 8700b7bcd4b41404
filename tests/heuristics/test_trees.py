"""Parsing, querying, writing and analyzing `.mlgo` files, checked against a reference model of Arm's loader."""

import doctest
import itertools
import pickle
import random
import re
import subprocess
import sys
from ctypes import c_float
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.paths import ROOT
from workbench import heuristics as mlgo
from workbench.heuristics import Branch, Heuristics, Key, Tree, collection
from workbench.support.errors import WorkbenchError

property_settings = settings(derandomize=True, deadline=None, database=None, max_examples=40)
TYPE, NATIVE, ONLY_RHS, RESHAPED = mlgo.KINDS
FIELD_COUNTS = {NATIVE: 3, ONLY_RHS: 7, RESHAPED: 9}
GEMM_TYPES = ["native", "reshaped-only-rhs", "reshaped"]
OPERATORS = ["<", "<=", "==", ">=", ">"]


def format_entry(tree_id=0, target="g76", dtype="f32", kind=RESHAPED):
    return f"{tree_id}, {target} , 8, {dtype}, best-performance, static, {kind}, [m,n,k,n]"


def format_branch(node, condition, if_true, if_false):
    feature, operator, threshold = condition.split()
    return f"b ,{node}, var, {feature}, {operator}, num, {threshold}, {if_true}, {if_false}"


def format_leaf(node, value="[4,2,4,2,8,1,0,1,0]", kind=RESHAPED):
    return f"l ,{node},{kind},{value}"


def format_file(entries, *blocks):
    """The table starts on line 6. With one entry, the first block opens on line 8."""
    lines = ["<header>", "gemm-version, [1,2,1]", "ip-type,gpu", "</header>", "<heuristics-table>"]
    lines += [*entries, "</heuristics-table>"]
    for tree_id, *nodes in blocks:
        lines += [f"<heuristic, {tree_id}>", *nodes, "</heuristic>"]
    return "\n".join(lines) + "\n"


def format_single_tree(*nodes):
    return format_file([format_entry()], [0, *nodes])


# The trees of Compute Library's unit test.
TEXT = format_file(
    [format_entry(0, kind=TYPE), format_entry(1, "g71", "f16", ONLY_RHS), format_entry(2, dtype="f16")],
    [
        0,
        format_branch(0, "m == 10.", 1, 2),
        format_leaf(1, " reshaped", TYPE),
        format_branch(2, "r_mn >= 2.", 3, 6),
        format_branch(3, "n >= 200.", 4, 5),
        format_leaf(4, "      reshaped-only-rhs", TYPE),
        format_leaf(5, "reshaped", TYPE),
        format_leaf(6, "reshaped-only-rhs", TYPE),
    ],
    [
        1,
        format_branch(0, "n > 100.", 1, 4),
        format_branch(1, "r_mnk <= 20.", 2, 3),
        "",
        format_leaf(2, " [4, 4,4,2,1,0,1]", ONLY_RHS),
        format_leaf(3, "[ 2, 2,4,2,1,1, 1 ]", ONLY_RHS),
        format_branch(4, "n >= 199.12", 5, 6),
        format_leaf(5, "[1, 4,3,4,0,0,0]", ONLY_RHS),
        format_leaf(6, "[5, 4,4,5,1,1,0]", ONLY_RHS),
    ],
    [2, format_leaf(0)],
)
ARM = Heuristics.parse(TEXT)
PACKING, RHS_TILE, TILE = ARM.keys


def run_query(heuristics, key, *sizes):
    return heuristics.query(key[0], target=key[1], dtype=key[2], **dict(zip("mnkb", sizes)))


def is_valid_arm_syntax(text):
    """Arm's tokens, one to a line, matched against its grammar."""
    tokens = re.findall(r"[\[\]]|[0-9]+\.?[0-9]*|\.[0-9]*|[^, \t\r\n][^,\n\[\]]*", text)
    stream = "".join(token.strip(" \t\r") + "\n" for token in tokens)
    name = r"[^0-9.\[\]\n][^\n]*"
    lists = "|".join(rf"{kind} \[ (INT ){{{width}}}\] " for kind, width in FIELD_COUNTS.items())
    grammar = (
        r"<header> gemm-version \[ (INT ){3}\] ip-type (gpu|cpu) </header> <heuristics-table> "
        rf"(INT {name} INT (f16|f32|qasymm8) best-(performance|memory-usage) (static|dynamic) "
        rf"({'|'.join(mlgo.KINDS)}) \[ ({name} )*\] )*</heuristics-table> (<heuristic INT > "
        rf"(b INT var (?i:{'|'.join(mlgo.FEATURES)}) ({'|'.join(OPERATORS)}) num [0-9]*\.[0-9]* INT INT "
        rf"|l INT (gemm-type ({'|'.join(GEMM_TYPES)}) |{lists}))*</heuristic> )*"
    )
    return bool(re.fullmatch(grammar.replace("INT", "[0-9]+").replace(" ", "\n"), stream))


def round_to_float32(number):
    return c_float(number).value


def find_reference_leaf(tree, *sizes):
    """Traverse `tree` as Arm does, in C floats.

    A product or quotient of floats, computed in double and then rounded, equals the float result."""
    m, n, k, b = map(round_to_float32, sizes)
    values = {"m": m, "n": n, "k": k, "b": b, "r_mn": m / n, "r_mk": m / k, "r_nk": n / k}
    values |= {
        "r_mnk": m / round_to_float32(n / k),
        "workload": round_to_float32(round_to_float32(m * n) * b) / 20,
    }
    node = 0
    while isinstance(branch_node := tree.nodes[node], Branch):
        difference = round_to_float32(values[branch_node.feature]) - branch_node.threshold
        outcomes = [
            difference < 0,
            difference <= 0,
            abs(round_to_float32(difference)) < round_to_float32(0.0001),
            difference >= 0,
            difference > 0,
        ]
        node = (
            branch_node.if_true if outcomes[OPERATORS.index(branch_node.operator)] else branch_node.if_false
        )
    return node


@st.composite
def generate_trees(draw, key, thresholds):
    ids = [0, *draw(st.lists(st.integers(1, 2**31 - 1), unique=True, max_size=14))]
    values = st.sampled_from(GEMM_TYPES)
    if key.kind != TYPE:
        values = st.tuples(*[st.integers(0, 2**31 - 1)] * FIELD_COUNTS[key.kind])
    nodes, leaf_ids = {}, [0]
    for children in zip(ids[1::2], ids[2::2]):
        parent = leaf_ids.pop(draw(st.integers(0, len(leaf_ids) - 1)))
        condition = draw(st.tuples(st.sampled_from(mlgo.FEATURES), st.sampled_from(OPERATORS), thresholds))
        nodes[parent] = Branch(*condition, *children)
        leaf_ids += children
    return Tree(key, nodes | {leaf_id: draw(values) for leaf_id in leaf_ids})


@st.composite
def generate_heuristics(draw):
    targets = st.from_regex(r"[a-zA-Z<é-]([ a-z0-9#.>-]{0,4}[a-z])?", fullmatch=True)
    keys = st.builds(
        Key,
        st.sampled_from(mlgo.KINDS),
        targets.filter(lambda target: " #" not in target and ">#" not in target),
        st.sampled_from(["f16", "f32", "qasymm8"]),
    )
    result = Heuristics(
        ip_type=draw(st.sampled_from(["cpu", "gpu"])), version=(draw(st.integers(0, 9)), 0, 3)
    )
    for key in draw(st.lists(keys, max_size=3)):
        tree = draw(generate_trees(key, st.floats(0, width=32, allow_infinity=False)))
        result = result.with_tree(replace(tree, cores=draw(st.integers(0, 64)), behaviour="dynamic"))
    return result


small_trees = generate_trees(PACKING, st.sampled_from([0, 0.05, 1 / 3, 0.5, 1, 1.5, 2, 2.00005, 3, 4, 7]))
GRID = np.array(list(itertools.product(range(1, 10), range(1, 10), range(1, 10), (1, 2, 3, 4, 8))))


@pytest.mark.parametrize(
    ("key", "sizes", "expected"),
    [
        (PACKING, (10, 1024, 20, 1), "reshaped"),
        (PACKING, (400, 201, 5, 1), "reshaped-only-rhs"),
        (PACKING, (400, 200, 199, 16), "reshaped-only-rhs"),
        (PACKING, (400, 199, 512, 4), "reshaped"),
        (RHS_TILE, (100, 1024, 20, 32), (4, 4, 4, 2, True, False, True)),
        (RHS_TILE, (128, 101, 20, 1), (2, 2, 4, 2, True, True, True)),
        (RHS_TILE, (400, 100, 512, 1), (5, 4, 4, 5, True, True, False)),
        (TILE, (100, 100, 20, 32), (4, 2, 4, 2, 8, True, False, True, False)),
        (TILE, (128, 512, 1024, 1), (4, 2, 4, 2, 8, True, False, True, False)),
    ],
)
def test_queries_from_arm_unit_test(key, sizes, expected):
    assert run_query(ARM, key, *sizes) == expected


@pytest.mark.parametrize(
    "key", [(RESHAPED, "g76", "f32"), (TYPE, "g77", "f32"), (ONLY_RHS, "g76", "qasymm8")]
)
def test_an_absent_key_lists_those_present(key):
    with pytest.raises(WorkbenchError, match=r"has gemm-type for g76 f32; .* g71 f16; .* g76 f16"):
        run_query(ARM, key, 1024, 1024, 100, 3)


CONDITION = "m == 10."
ARM_INVALID_FILES = [
    (
        format_single_tree(format_leaf(0)).replace("gpu", "pu").replace("</heuristics-table>", "</heurist"),
        3,
        "'pu'",
    ),
    (format_file([format_entry()]), 6, "no tree"),
    (format_file([], [1, format_leaf(0)]), 7, "no entry"),
    (format_file([format_entry(kind=TYPE)], [0, format_leaf(0)]), 9, "its tree is gemm-type"),
    (
        format_file([format_entry(), format_entry(0, "g71")], [0, format_leaf(0)], [1, format_leaf(0)]),
        7,
        "already used on line 6",
    ),
    (
        format_file([format_entry(), format_entry(1)], [0, format_leaf(0)], [1, format_leaf(0)]),
        7,
        "already listed on line 6",
    ),
    (
        format_file([format_entry(), format_entry(1, "g71")], [0, format_leaf(0)], [0, format_leaf(0)]),
        12,
        "twice",
    ),
    (format_single_tree(), 8, "empty"),
    (format_single_tree(format_branch(2, CONDITION, 3, 4), format_leaf(3), format_leaf(4)), 8, "no root"),
    (format_single_tree(format_branch(0, CONDITION, 1, 2), format_leaf(1)), 9, "node 2, which is missing"),
    (
        format_single_tree(format_branch(0, CONDITION, 1, 2), format_leaf(1), format_leaf(1), format_leaf(2)),
        11,
        "node on line 10",
    ),
    (
        format_single_tree(
            format_branch(0, CONDITION, 1, 2),
            format_leaf(1),
            format_leaf(2),
            format_branch(4, CONDITION, 5, 6),
            *map(format_leaf, (5, 6, 7)),
        ),
        12,
        "not connected",
    ),
    (format_single_tree(format_branch(0, CONDITION, 0, 1), format_leaf(1)), 9, "cycles"),
    (
        format_single_tree(
            format_branch(0, CONDITION, 1, 5),
            format_branch(1, CONDITION, 2, 3),
            format_leaf(2),
            format_branch(3, CONDITION, 0, 4),
            format_leaf(4),
            format_leaf(5),
        ),
        12,
        "cycles",
    ),
    (
        format_single_tree(format_branch(0, "magic_feature == 10.", 1, 2), format_leaf(1), format_leaf(2)),
        9,
        "a feature",
    ),
]
OTHER_INVALID_FILES = [
    ("", 1, "empty"),
    (TEXT[: TEXT.index("199.12")], 25, "truncated"),
    (TEXT + "more", 32, "'more'"),
    (format_single_tree(format_branch(0, CONDITION, 1, 1), format_leaf(1)), 9, "two parents"),
    (format_single_tree(format_branch(0, "m != 1.", 1, 2), format_leaf(1), format_leaf(2)), 9, "an operator"),
    (format_single_tree(format_branch(0, "m < -1.", 1, 2), format_leaf(1), format_leaf(2)), 9, "negative"),
    (format_single_tree(format_branch(0, "m < 1,5", 1, 2), format_leaf(1), format_leaf(2)), 9, "no comma"),
    (format_single_tree(format_leaf(0, "[4,2,4]")), 9, "has 9 fields"),
    (format_single_tree(format_leaf(0, "[4,2,4,2,8,1,0,1,0,0]")), 9, "has 9 fields"),
    (format_single_tree(format_leaf(0, "[4.5,2,4,2,8,1,0,1,0]")), 9, "must be an integer"),
    (TEXT.encode("utf-16"), 1, "UTF-8"),
]


@pytest.mark.parametrize(
    ("text", "line", "cause"), ARM_INVALID_FILES + OTHER_INVALID_FILES, ids=itertools.count()
)
def test_invalid_files_name_line_and_cause(text, line, cause):
    with pytest.raises(WorkbenchError, match=rf"^line {line}: .*{cause}"):
        Heuristics.parse(text)


@pytest.mark.parametrize(
    ("old", "new", "lines"),
    [
        ("\n", "\r\n", []),
        ("\n", ",", []),
        (",", " ,,\t", []),
        ("r_mn,", "R_MN,", []),
        ("[1,2,1]", "[1 2 1]", []),
        ("8,1,0,1,0]", f"8,{'9' * 5000},0,7,0]", []),
        ("<heuristic, 2>", "<heuristic, 1>\n</heuristic>\n<heuristic, 2>", []),
        ("<header>", "\ufeff<header>", [1]),
        ("\n", "\r", [1]),
        ("f16", "F16", [7, 8]),
        ("10.", "10", [11]),
        ("200.", "2e2", [14]),
        ("[5,", "[5.0,", [27]),
        ("5,1,1,0]", "5,True,1,false]", [27, 27]),
        ("<heuristic, 2>", "<heuristic 2>", [29]),
        ("ip-type,gpu", "ip-type,\xa0gpu  # Mali", [3, 3]),
    ],
    ids=itertools.count(),
)
def test_syntax_variants_load_and_report_departures(old, new, lines, tmp_path):
    text = TEXT.replace(old, new)
    (tmp_path / "typed.mlgo").write_bytes(text.encode())
    loaded = Heuristics.load(tmp_path / "typed.mlgo")
    assert loaded.dumps() == ARM.dumps()
    assert [departure.line for departure in loaded.departures] == lines
    assert is_valid_arm_syntax(text) == (not lines)


def test_uppercase_target_matches_and_is_reported():
    uppercase = Heuristics.parse(TEXT.upper())
    assert run_query(uppercase, PACKING, 10, 1024, 20) == "reshaped"
    assert [finding.problem for finding in mlgo.findings(uppercase)].count("target") == 3


@property_settings
@given(generate_heuristics())
def test_write_then_read_is_the_identity(heuristics):
    text = heuristics.dumps()
    assert is_valid_arm_syntax(text)
    # Without newlines, the parser's single-line fast path does not apply.
    for variant in text, text.replace("\n", ","):
        loaded = Heuristics.parse(variant)
        assert (loaded, loaded.departures, loaded.dumps()) == (heuristics, (), text)


def test_corrupted_files_raise_or_load_with_accurate_departures():
    rng = random.Random(0)
    tokens = re.findall(r"[\w<>/=-]+|.", TEXT, re.DOTALL)
    replacements = [
        *tokens,
        "",
        "",
        "²",
        "٣",
        "1e999",
        "nan",
        "-",
        "+",
        "#",
        "\0",
        "\r",
        "\x1c",
        "\ud800",
        "9" * 20,
        ".",
    ]
    load_count = 0
    for _ in range(3000):
        corrupted = tokens.copy()
        for _ in range(rng.randint(1, 2)):
            corrupted[rng.randrange(len(corrupted))] = rng.choice(
                rng.choice([replacements, replacements[-16:]])
            )
        try:
            loaded = Heuristics.parse(text := "".join(corrupted))
        except WorkbenchError as error:
            assert re.match(r"line \d+: ", str(error))
        else:
            load_count += 1
            assert loaded.departures or is_valid_arm_syntax(text)
            assert is_valid_arm_syntax(loaded.dumps())
    assert load_count > 50


@property_settings
@given(small_trees, st.lists(st.tuples(*[st.integers(1, 8) | st.integers(1, 2**32 - 1)] * 4), min_size=1))
def test_queries_follow_arms_arithmetic(tree, shapes):
    expected = [find_reference_leaf(tree, *shape) for shape in shapes]
    assert [tree.decide(*shape).leaf for shape in shapes] == expected
    values = Heuristics((tree,)).query_many(
        TYPE, target="g76", dtype="f32", **dict(zip("mnkb", zip(*shapes)))
    )
    assert values.tolist() == [tree.nodes[node] for node in expected]


@pytest.mark.parametrize(
    ("condition", "sizes", "outcome"),
    [
        ("m > 16777216.", (16777217, 1, 1), False),
        ("r_mn <= 0.1", (1, 10, 1), True),
        ("r_mn > 0.1", (1, 10, 1), False),
        ("r_mk == 0.3333", (1, 1, 3), True),
        ("r_mk == 0.3332", (1, 1, 3), False),
        ("workload == 6.", (4, 10, 999, 3), True),
        ("r_nk > 1000.", (1, 1, 0), True),
        ("r_nk <= 1000.", (1, 0, 0), False),
    ],
)
def test_rounding_tolerance_and_zero_sizes(condition, sizes, outcome):
    (tree,) = Heuristics.parse(
        format_single_tree(format_branch(0, condition, 1, 2), format_leaf(1), format_leaf(2))
    ).trees
    assert tree.decide(*sizes).leaf == tree.leaf_ids(*sizes) == (1 if outcome else 2)


@pytest.mark.parametrize("size", [-1, 2.5, "8", None, 2**32, 10**30, float("nan"), [1, 2]])
def test_invalid_sizes_raise(size):
    with pytest.raises(WorkbenchError, match=r"must be an integer|query_many"):
        run_query(ARM, PACKING, size, 1, 1)


def test_a_decision_shows_its_path():
    decision = ARM.decide(TYPE, target="g76", dtype="f32", m=400, n=160, k=5)
    steps = [(step.node, str(step.branch), step.value, step.outcome) for step in decision.path]
    assert steps == [(0, "m == 10", 400, False), (2, "r_mn >= 2", 2.5, True), (3, "n >= 200", 160, False)]
    heuristics = ARM.with_tree(Tree(Key(RESHAPED, "g76", "f32"), {0: mlgo.ReshapedConfig(m0=6)}))
    choice = heuristics.choose(target="g76", dtype="f32", m=400, n=160, k=5)
    assert (choice.config.m0, choice.packing.leaf, choice.tile.leaf) == (6, 5, 0)


def test_edits_make_copies(tmp_path):
    edited = ARM.with_threshold(PACKING, 0, 11).with_leaf(RHS_TILE, 6, {"m0": 3})
    edited.save(tmp_path / "edited.mlgo")
    expected = Heuristics.parse(TEXT.replace("10.", "11.").replace("[5,", "[3,"))
    assert Heuristics.load(tmp_path / "edited.mlgo") == pickle.loads(pickle.dumps(edited)) == expected
    assert Heuristics.parse(TEXT) == ARM


@pytest.mark.parametrize(
    ("invalid_call", "cause"),
    [
        (lambda: ARM.with_threshold(PACKING, 0, -1), "from 0"),
        (lambda: ARM.with_threshold(PACKING, 0, float("nan")), "from 0"),
        (lambda: ARM.with_threshold(PACKING, 1, 5), "is a leaf"),
        (lambda: ARM.with_leaf(PACKING, 9, "native"), "no node 9"),
        (lambda: ARM.with_leaf(PACKING, 1, "nativ"), "Did you mean 'native'"),
        (lambda: ARM.with_leaf(TILE, 0, {"m0": -1}), "m0 must be"),
        (lambda: ARM.with_leaf(TILE, 0, mlgo.NativeConfig()), "9 fields"),
        (lambda: Tree(Key(TYPE, "8cx", "f32"), {0: "native"}), "cannot name a target"),
        (lambda: Heuristics(ARM.trees * 2), "2 trees have"),
        (lambda: Heuristics.load("absent.mlgo"), "Cannot read"),
        (lambda: Heuristics.parse(" " * (2**26 + 1)), "limit of 64 MiB"),
    ],
)
def test_invalid_calls_name_the_cause(invalid_call, cause):
    with pytest.raises(WorkbenchError, match=cause):
        invalid_call()


def format_chain(branch_count):
    """Leaf 2i + 1 is for m == i + 1."""
    pairs = [
        (format_branch(2 * i, f"m <= {i + 1}.", 2 * i + 1, 2 * i + 2), format_leaf(2 * i + 1))
        for i in range(branch_count)
    ]
    return format_single_tree(*itertools.chain(*pairs), format_leaf(2 * branch_count))


def test_limits_on_nodes_and_depth():
    (tree,) = Heuristics.parse(format_chain(49_999)).trees
    assert tree.depth == 49_999
    assert tree.decide(1001, 1, 1).leaf == tree.leaf_ids(1001, 1, 1) == 2001
    for query in tree.decide, tree.leaf_ids:
        with pytest.raises(WorkbenchError, match=r"line 2011: .* too deep"):
            query(1002, 1, 1)
    with pytest.raises(WorkbenchError, match=r"line 100009: .* 100,000 nodes"):
        Heuristics.parse(format_chain(50_000))
    findings = mlgo.findings(Heuristics.parse(format_chain(1002)))
    assert [finding.node for finding in findings if finding.problem == "too-deep"] == [2003, 2004]


def test_limit_on_trees():
    def format_trees(count):
        return format_file(
            [format_entry(i, f"g{i}") for i in range(count)], *([i, format_leaf(0)] for i in range(count))
        )

    assert [len(Heuristics.parse(format_trees(count)).trees) for count in (0, 100)] == [0, 100]
    with pytest.raises(WorkbenchError, match=r"line 106: .* 100 trees"):
        Heuristics.parse(format_trees(101))


def test_findings_in_arms_file():
    assert [(finding.problem, finding.key, finding.node, finding.line) for finding in mlgo.findings(ARM)] == [
        ("idle", RHS_TILE, 4, 25),
        ("unreachable", RHS_TILE, 5, 26),
    ]
    oversized = ARM.with_leaf(TILE, 0, {"m0": 9, "k0": 5})
    assert "m0 is 9, not 2 to 8; k0 is 5" in str(mlgo.findings(oversized)[-1])
    assert "rejected" not in {finding.problem for finding in mlgo.findings(replace(oversized, ip_type="cpu"))}
    findings = mlgo.findings(ARM.with_leaf(PACKING, 5, "reshaped-only-rhs"))
    assert [(finding.problem, finding.node) for finding in findings[:2]] == [("idle", 2), ("idle", 3)]


@pytest.mark.parametrize(
    ("conditions", "reachable"),
    [
        (["m > 4.", "m < 5."], False),
        (["m >= 10.", "n <= 5.", "r_mn < 2."], False),
        (["m >= 10.", "n <= 5.", "r_mn <= 2."], True),
        (["r_mn > 2.", "r_nk > 2.", "r_mk < 3.9"], False),
        (["m > 100.", "n > 100.", "workload < 500."], False),
        (["r_mn == 1.37", "m < 20."], False),
        (["r_mn == 1.37", "k == 777.", "b > 3000000000."], True),
    ],
)
def test_reachability_uses_relations_between_features(conditions, reachable):
    nodes = [format_branch(2 * i, condition, 2 * i + 2, 2 * i + 1) for i, condition in enumerate(conditions)]
    last = 2 * len(conditions)
    (tree,) = Heuristics.parse(
        format_single_tree(*nodes, *map(format_leaf, [*range(1, last, 2), last]))
    ).trees
    shapes = mlgo.example_shapes(tree)
    assert (last in shapes) == reachable
    assert not reachable or find_reference_leaf(tree, *shapes[last]) == last


@property_settings
@given(small_trees, small_trees)
def test_analysis_misses_nothing_that_enumeration_finds(first, second):
    shapes = mlgo.example_shapes(first)
    assert set(first.leaf_ids(*GRID.T).tolist()) <= set(shapes)
    assert all(find_reference_leaf(first, *shapes[node]) == node for node in first.leaves if shapes.get(node))
    pair = Heuristics((first,)), Heuristics((second,))
    examples = {
        (disagreement.first_leaf, disagreement.second_leaf): disagreement.shape
        for disagreement in mlgo.disagreements(*pair)
    }
    assert {
        (disagreement.first_leaf, disagreement.second_leaf)
        for disagreement in mlgo.disagreements(*pair, GRID)
    } <= set(examples)
    for leaves, shape in examples.items():
        assert (
            shape is None
            or (find_reference_leaf(first, *shape), find_reference_leaf(second, *shape)) == leaves
        )
        assert first.nodes[leaves[0]] != second.nodes[leaves[1]]


def test_disagreements_find_a_narrow_interval_and_a_missing_tree():
    edited = Heuristics(ARM.with_threshold(PACKING, 3, 201).trees[:2])
    assert mlgo.disagreements(ARM, edited) == [
        (PACKING, (400, 200, 1, 1), "reshaped-only-rhs", "reshaped", 4, 5),
        (TILE, (1, 1, 1, 1), ARM.trees[2].nodes[0], None, 0, None),
    ]
    assert mlgo.disagreements(ARM, ARM.with_threshold(PACKING, 3, 199.5)) == []


def test_import_loads_no_heavy_library():
    code = (
        "import sys, workbench.heuristics; print({'sklearn', 'scipy', 'pandas', 'onnx'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_documentation_examples_pass():
    page = ROOT / "docs" / "heuristics.md"
    for outcome in (
        doctest.testfile(str(page), module_relative=False, encoding="utf-8"),
        doctest.testmod(collection),
    ):
        assert outcome.attempted
        assert not outcome.failed
