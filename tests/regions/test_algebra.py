"""Properties of the region algebra, each checked by enumerating elements."""

import doctest
import math
import random
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.paths import ROOT
from tests.support.workloads.region_pairs import (
    build_address_map,
    compose_address_maps,
    generate_random_pairs,
    is_one_region,
    make_placeholder_array,
)
from workbench.regions import Region, apply, fuse, locate, unwritten
from workbench.regions.presets import MNN_CASES
from workbench.support.errors import WorkbenchError

property_settings = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def make_linear_region(count, src=(0, 1), dst=(0, 1)):
    return Region([count], (src[0], [src[1]]), (dst[0], [dst[1]]))


def make_transpose(*shape, order=None):
    return Region.from_views(make_placeholder_array(shape).transpose(order))


def has_duplicate_write(regions):
    return len(build_address_map(regions)) < sum(region.count for region in regions)


def assert_copies(regions, expected):
    assert build_address_map(regions) == expected
    assert sum(region.count for region in regions) == len(expected)


@st.composite
def draw_region(draw, injective=True):
    """Draw a region with arbitrary src strides. If `injective`, it writes a stepped, flipped, permuted view."""
    size = draw(st.lists(st.sampled_from([2, 3, 4, 5, 6, 1, 2, 3, 4, 8, 0]), max_size=4))
    src, dst = (draw(st.tuples(*[st.integers(-8, 12)] * len(size))) for _ in range(2))
    if injective:
        dst, stride = list(dst), draw(st.integers(1, 2))
        for axis in draw(st.permutations(range(len(size)))):
            dst[axis] = -stride if dst[axis] < 0 else stride
            stride = stride * max(size[axis], 1) + draw(st.integers(0, 2))

    def draw_view(strides):
        lowest = sum(min(0, max(count - 1, 0) * stride) for count, stride in zip(size, strides))
        return draw(st.integers(0, 7)) - lowest, strides

    return Region(size, draw_view(src), draw_view(dst))


any_region = draw_region() | draw_region(injective=False)


@pytest.mark.parametrize(("first", "second", "answer", "region_count"), MNN_CASES)
def test_mnn_cases(first, second, answer, region_count):
    first, second = Region.parse(first), Region.parse(second)
    fusion = fuse(first, second)
    assert len(fusion.regions) == region_count
    assert_copies(fusion.regions, compose_address_maps([first], [second]))
    assert answer is None or fusion.check(Region.parse(answer))


def test_operator_pairs_fuse_to_one_region_if_possible():
    counts = []
    for first, second in generate_random_pairs(5000):
        fused, expected = fuse(first, second).regions, compose_address_maps([first], [second])
        counts.append(math.inf if fused is None else len(fused))
        if fused is not None:
            assert_copies(fused, expected)
        assert counts[-1] <= 1 or not is_one_region(expected)
    assert np.mean(np.less_equal(counts, 1)) >= 0.92
    assert np.mean(np.less_equal(counts, 8)) >= 0.988


@settings(property_settings, max_examples=400)
@given(any_region, any_region)
def test_fusion_equals_sequential_execution(first, second):
    fusion = fuse(first, second, limit=256)
    if has_duplicate_write([first]) or has_duplicate_write([second]):
        assert fusion.regions is None
        assert "twice" in fusion.reason
    else:
        assert_copies(fusion.regions, compose_address_maps([first], [second]))


@property_settings
@given(draw_region(), draw_region(), draw_region())
def test_chains(first, second, third):
    fused = fuse(first, second, third, limit=256).regions
    assert_copies(fused, compose_address_maps([first], [second], [third]))


@property_settings
@given(st.lists(any_region, max_size=3), st.lists(draw_region(), max_size=2))
def test_copies_of_several_regions(writers, readers):
    fusion = fuse(writers, readers, limit=256)
    if has_duplicate_write(writers) or has_duplicate_write(readers):
        assert "twice" in fusion.reason
    else:
        assert_copies(fusion.regions, compose_address_maps(writers, readers))


def test_concat_pad_transpose_chain_agrees_with_numpy():
    source = np.arange(1, 61)
    left, right = source[:24].reshape(2, 3, 4), source[24:].reshape(3, 3, 4)
    concatenated, padded = np.empty((5, 3, 4)), np.empty((5, 5, 6))
    concat = [Region.from_views(right, concatenated[:3]), Region.from_views(left, concatenated[3:])]
    pad = Region.from_views(concatenated, padded[:, 1:4, 1:5])
    fused = fuse(concat, pad, Region.from_views(padded.transpose(1, 2, 0)[1:])).regions
    expected = np.pad(np.concatenate([right, left]), [(0, 0), (1, 1), (1, 1)], constant_values=-1)
    out = apply(fused, source, np.empty((4, 6, 5), source.dtype))
    apply(unwritten(fused, out.size), [-1], out)
    assert len(fused) == 2
    np.testing.assert_array_equal(out, expected.transpose(1, 2, 0)[1:])


def test_concat_of_many_regions_fuses_with_split():
    concatenated = np.empty((50, 64, 3))
    concat = [Region.from_views(np.empty((50, 3)), concatenated[:, index]) for index in range(64)]
    split = [Region.from_views(concatenated[:, index], concatenated[:, 63 - index]) for index in range(64)]
    assert_copies(fuse(concat, split).regions, compose_address_maps(concat, split))


def test_chain_that_only_fuses_in_reverse_order():
    chain = make_transpose(101, 103), make_transpose(101, 103), make_transpose(103, 101)
    assert fuse(*chain[:2]).regions is None
    assert fuse(*chain).regions == (chain[0].canonical(),)


def test_interleaved_subregions_merge_into_one_region():
    subregions = [Region([2], (1, [13]), (1, [5])), Region([2], (7, [1]), (3, [1]))]
    assert fuse(subregions).regions == (Region([2, 2], (1, [7, 6]), (1, [3, 2])),)


def test_large_regions_are_not_enumerated():
    fusion = fuse(
        make_transpose(1000, 1024, 999, order=(2, 0, 1)), make_transpose(999, 1000, 1024, order=(1, 2, 0))
    )
    assert fusion.regions == (make_linear_region(1000 * 1024 * 999),)
    verdict = fusion.check(make_linear_region(10**9))
    assert (verdict.cell, verdict.expected, verdict.found) == (10**9, 10**9, None)
    assert fusion.follow(10**9 + 7)[-1].src == 10**9 + 7


def test_failed_fusion_has_a_reason_and_succeeds_with_a_higher_limit():
    pair = make_transpose(11, 13), make_transpose(11, 13)
    failed = fuse(*pair, limit=2)
    assert failed.regions is None
    assert "rows of 11" in failed.reason
    assert "limit is 2" in str(failed)
    assert_copies(fuse(*pair, limit=64).regions, compose_address_maps(pair[:1], pair[1:]))
    assert "too many subregions" in fuse(make_transpose(30011, 30013), make_transpose(30011, 30013)).reason


@property_settings
@given(draw_region(), draw_region())
def test_each_step_preserves_the_copy(first, second):
    written = build_address_map([first])
    for step in fuse(first, second).steps:
        assert str(step).endswith(".")
        if step.kind in ("align", "compose"):
            assert (
                build_address_map(step.after).items()
                <= compose_address_maps([first], step.before[:1]).items()
            )
        else:
            assert_copies(step.after + step.dropped, build_address_map(step.before))
            assert written.keys().isdisjoint(build_address_map(step.dropped).values())


def test_steps_of_a_misaligned_slice():
    steps = fuse(*map(Region.parse, MNN_CASES[5][:2])).steps
    assert {step.kind for step in steps} >= {"simplify", "split", "cut", "align", "compose"}


@property_settings
@given(draw_region(), draw_region(), st.lists(any_region, max_size=1), st.randoms(), st.sampled_from([1, 8]))
def test_check_finds_the_first_incorrect_address(first, second, random_regions, rng, limit):
    fusion, expected = fuse(first, second, limit=limit), compose_address_maps([first], [second])
    correct = fuse(first, second, limit=256).regions
    assert fusion.check(correct).ok
    perturbed = [
        Region(
            region.size,
            (region.src.offset, [stride + rng.randint(0, 1) for stride in region.src.strides]),
            region.dst,
        )
        for region in correct
    ]
    for answer in random_regions, perturbed, correct[1:]:
        verdict, actual = fusion.check(answer), build_address_map(answer)
        if has_duplicate_write(answer):
            assert not verdict
            assert "twice" in str(verdict)
            continue
        address = min(
            (address for address in expected | actual if expected.get(address) != actual.get(address)),
            default=None,
        )
        assert verdict.ok == (address is None)
        assert (verdict.cell, verdict.expected, verdict.found) == (
            address,
            expected.get(address),
            actual.get(address),
        )


def test_check_works_on_a_pair_that_does_not_fuse():
    pair = make_transpose(101, 103), make_transpose(101, 103)
    verdict = fuse(*pair).check(pair[0])
    expected = compose_address_maps(pair[:1], pair[1:])[1]
    assert (
        str(verdict)
        == f"Destination cell 1 should get source cell {expected}, but this gives it source cell 103."
    )


@property_settings
@given(any_region)
def test_canonical_mnn_and_text_forms_are_equivalent(region):
    def list_address_pairs(regions):
        return sorted(
            pair for subregion in regions for pair in zip(*map(np.ndarray.tolist, subregion.list_addresses()))
        )

    assert (
        dict(pair[::-1] for pair in list_address_pairs([region])).keys() == build_address_map([region]).keys()
    )
    assert list_address_pairs([region.canonical()]) == list_address_pairs([region])
    assert list_address_pairs(map(Region.from_mnn, region.to_mnn())) == list_address_pairs([region])
    assert Region.parse(str(region)) == region


@property_settings
@given(draw_region(), st.randoms())
def test_canonical_form_does_not_depend_on_the_loops(region, rng):
    axis = next((axis for axis, size in enumerate(region.size) if size in (4, 6, 8)), None)
    axes = (region if axis is None else region.tile_axis(axis, 2)).axes
    shuffled = Region.from_axes(rng.sample(axes, len(axes)), region.src.offset, region.dst.offset)
    assert shuffled.canonical() == region.canonical() == region.canonical().canonical()


def test_to_mnn_unrolls_the_shortest_loops():
    assert len(make_transpose(5, 2, 7, 3, 6).to_mnn()) == 6
    row = [0, 1, 1, 16, 0, 1, 4, 1, 1, 16, 4]
    assert Region.from_mnn(np.array(row, np.int32)).to_mnn() == [row]


@property_settings
@given(any_region)
def test_apply_locate_and_unwritten(region):
    expected = build_address_map([region])
    source = np.arange(max(region.list_addresses()[0], default=0) + 1)
    if has_duplicate_write([region]):
        with pytest.raises(WorkbenchError, match="twice"):
            apply(region, source)
        return
    element_count = max(expected, default=0) + 3
    assert apply(region, source, np.full(element_count, -1)).tolist() == [
        expected.get(address, -1) for address in range(element_count)
    ]
    assert_copies(
        unwritten(region, element_count),
        {address: 0 for address in range(element_count) if address not in expected},
    )
    for address in random.Random(0).sample(range(element_count), 3):
        hop = locate(region, address)
        assert (hop and hop.src) == expected.get(address)
        assert hop is None or region.dst(hop.position) == address


@property_settings
@given(st.lists(any_region, max_size=3))
def test_unwritten_elements_of_several_regions(regions):
    written = build_address_map(regions)
    element_count = max(written, default=0) + 1
    if has_duplicate_write(regions):
        with pytest.raises(WorkbenchError, match="twice"):
            unwritten(regions, element_count)
    else:
        assert_copies(
            unwritten(regions, element_count),
            {address: 0 for address in range(element_count) if address not in written},
        )


def test_pad_border_is_three_regions():
    padded = make_placeholder_array((8, 114, 114, 64))
    inside = Region.from_views(np.empty(1), padded[:, 1:-1, 1:-1])
    border = unwritten(inside, padded.size)
    assert len(border) == 3
    assert sum(region.count for region in border) == padded.size - inside.count


def test_interleaved_writes_are_distinguished_from_duplicate_writes():
    interleaved = Region([5000, 2], (0, [2, 1]), (0, [2, 5001]))
    assert locate(interleaved, 5003).position == (1, 1)
    assert_copies(fuse(interleaved, make_linear_region(20000)).regions, build_address_map([interleaved]))
    finely_interleaved = Region([300, 300], (0, [300, 1]), (0, [300, 301]))
    assert apply(finely_interleaved, np.arange(90000))[601] == 301
    assert "twice" in fuse(Region([2, 2, 2], (0, [4, 2, 1]), (0, [2, 3, 5])), make_linear_region(4)).reason


def test_views_of_arrays():
    array = np.arange(120.0).reshape(4, 5, 6)
    windows = np.lib.stride_tricks.sliding_window_view(array[1], 3, axis=1)
    for view in array[::-1, 1:, ::2].T, np.broadcast_to(array[2, :, :1], (3, 5, 2)), windows, array[:0]:
        np.testing.assert_array_equal(apply(Region.from_views(view), array), view.ravel())
    expected = array[::-1].copy()
    np.testing.assert_array_equal(apply(Region.from_views(array[::-1]), array, array), expected)


def test_hop_prints_its_address_arithmetic():
    assert str(locate(make_transpose(2, 3), 3)) == "dst[0 + 1·2 + 1·1 = 3] ← src[0 + 1·1 + 1·3 = 4]"


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: make_linear_region(-1), "negative"),
        (
            lambda: make_linear_region(4, src=(2, -1)),
            "address -1, which is below zero. Raise the src offset to at least 3",
        ),
        (lambda: make_linear_region(2.5), "must be integers"),
        (lambda: make_linear_region(2**40, dst=(0, 2**40)), "64 bits"),
        (lambda: Region([2, 2], (0, [1]), (0, [2, 1])), "2 sizes but 1 src strides"),
        (lambda: Region([2], 0, (0, [1])), r"\(offset, strides\)"),
        (lambda: Region([1] * 65, (0, [1] * 65), (0, [1] * 65)), "limit is 64"),
        (lambda: Region.from_mnn([1] * 10), "11 integers .* has 10"),
        (lambda: Region.from_mnn("0, 1"), "Region.parse"),
        (lambda: Region.from_views([1, 2]), "NumPy array"),
        (lambda: Region.from_views(np.empty(3), np.empty(4)), "cannot be copied"),
        (lambda: Region.from_views(np.empty((2, 3), order="F")), "row-major"),
        (lambda: make_transpose(*[20] * 7).to_mnn(), "160,000 rows"),
        (lambda: make_linear_region(2**31 + 1).to_mnn(), "32 bits"),
        (lambda: make_linear_region(10**9).list_addresses(), "limit"),
        (lambda: apply(make_linear_region(4), np.zeros(3)), "address 3, past the end of a source of 3"),
        (lambda: apply(make_linear_region(4), np.zeros(4), np.zeros(3)), "past the end of a destination"),
        (lambda: apply(make_linear_region(4), np.zeros(4), np.zeros(8)[::2]), "C-contiguous"),
        (lambda: apply(make_linear_region(2, dst=(0, 2**61)), np.zeros(2)), "No memory"),
        (lambda: unwritten(make_linear_region(4), 3), "past the end"),
        (lambda: fuse([0] * 11, make_linear_region(1)), "Region.from_mnn"),
        (lambda: fuse([make_linear_region(1)] * 257, make_linear_region(1)), "at most 256"),
        (lambda: fuse(make_linear_region(1), make_linear_region(1), limit=0), "from 1 to 256"),
        (
            lambda: fuse(make_linear_region(2, dst=(0, 0)), make_linear_region(1)).check(
                make_linear_region(1)
            ),
            "first copy writes offset 0 twice",
        ),
    ],
)
def test_invalid_arguments_raise(invalid_call, message):
    with pytest.raises(WorkbenchError, match=message):
        invalid_call()


def test_examples_in_the_documentation():
    modules = [import_module(f"workbench.regions.{name}") for name in ("arrays", "fusion", "region")]
    page = doctest.testfile(str(ROOT / "docs" / "regions.md"), module_relative=False, encoding="utf-8")
    for failed, attempted in [*map(doctest.testmod, modules), page]:
        assert attempted
        assert not failed


def test_regions_package_imports_no_large_library():
    script = "import sys, workbench.regions; print(*sys.modules)"
    imported_modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"onnx", "onnxruntime", "llvmlite", "matplotlib", "ipywidgets"}.isdisjoint(imported_modules)
