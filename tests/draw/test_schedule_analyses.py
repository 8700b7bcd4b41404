"""Tests the schedule view's analyses against enumeration, and its instruction counts against known kernels."""

from itertools import product
from math import prod

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llvmlite import binding as llvm

import workbench as wb
from tests.support.markup import ParsedHtml
from tests.support.schedules import make_gemm_schedule
from workbench.backends.cpu.codegen.kernel import emit_kernel
from workbench.draw.schedule.assembly import assemble_nest, find_inner_loop
from workbench.draw.schedule.footprints import Intervals, compute_footprint, count_blocks
from workbench.draw.schedule.iteration_order import (
    OperandGrid,
    get_row_major_offset,
    list_frames,
    list_tensor_accesses,
)
from workbench.draw.schedule.nests import mark_changes
from workbench.draw.schedule.working_sets import compute_working_sets
from workbench.expr.index import Iterator, as_index, make_guard
from workbench.expr.scalar import Operand
from workbench.loop_ir.nest import anonymize
from workbench.schedule.cpu.launches import CpuKernel
from workbench.support.rendering import render_subject


def make_tiled_nest(m, n, k, rows, columns):
    nest = make_gemm_schedule(m, n, k).nests[0].split("i", rows).split("j", columns)
    nest = nest.reorder("j_outer", "i_outer", "k", "i_inner", "j_inner")
    return nest.unroll("i_inner").vectorize("j_inner")


def expand_intervals(footprint):
    return {int(start) + step for start in footprint.starts for step in range(footprint.length)}


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(1, 6), min_size=3, max_size=3),
    st.lists(st.integers(-9, 20), min_size=4, max_size=4),
    st.integers(1, 5),
    st.integers(1, 14),
    st.integers(1, 9),
)
def test_footprint_and_block_count_equal_enumeration(extents, factors, divisor, limit, block_size):
    def compute_offset(a, b, c):
        return a * factors[0] + b * factors[1] + c // divisor * factors[2] + c % divisor * factors[3] + 7

    a, b, c = (Iterator(name, extent) for name, extent in zip("abc", extents))
    a_values = range(extents[0] // 2, extents[0])
    footprint = compute_footprint(
        as_index(compute_offset(a, b, c)), [make_guard(2 * a + b - 1, limit)], {a: a_values}
    )
    points = product(a_values, range(extents[1]), range(extents[2]))
    expected = {compute_offset(*point) for point in points if 0 <= 2 * point[0] + point[1] - 1 < limit}
    assert expand_intervals(footprint) == expected
    assert count_blocks([footprint, footprint], block_size) == len({x // block_size for x in expected})


@pytest.mark.parametrize("m, n, k", [(13, 37, 21), (12, 32, 16), (7, 50, 3)])
def test_working_sets_of_a_tiled_gemm_equal_enumeration(m, n, k):
    nest = make_tiled_nest(m, n, k, 6, 16)
    for depth, working_set in enumerate(compute_working_sets(nest)):
        ranges = [range(loop.extent if d >= depth else 1) for d, loop in enumerate(nest.loops)]
        points = [(6 * io + ii, 16 * jo + ji, r) for jo, io, r, ii, ji in product(*ranges)]
        points = [(i, j, r) for i, j, r in points if i < m and j < n]
        offsets = {"A": [i * k + r for i, _, r in points], "B": [r * n + j for _, j, r in points]}
        if depth < 2:  # from `k` inward, the results are in registers
            offsets["y"] = [i * n + j for i, j, _ in points]
        expected = {name: 64 * len({x // 16 for x in values}) for name, values in offsets.items()}
        assert (working_set.loop, working_set.buffer_bytes) == (nest.loop_names[depth], expected)
    assert depth == 4


def test_a_cache_replaces_its_source_in_the_working_sets_inside_its_loop():
    outer, inner, *_ = compute_working_sets(make_tiled_nest(12, 40, 8, 6, 8).cache_read("B", "j_outer"))
    assert {"B", "B_cache"} <= outer.buffer_bytes.keys()
    assert "B" not in inner.buffer_bytes and inner.buffer_bytes["B_cache"] == 8 * 8 * 4


def test_a_gathered_operand_is_not_counted():
    b = wb.GraphBuilder()
    graph = b.build(y=b.gather(b.input("table", (50, 16)), b.input("rows", (4,), "int64")))
    working_set = compute_working_sets(wb.lower(graph, auto_schedule=False).nests[0])[0]
    assert working_set.buffer_bytes == {"y": 256, "table": None, "rows": 64} and not working_set.is_exact


def test_frames_follow_program_order_over_the_original_of_a_packed_operand():
    nest = make_tiled_nest(10, 20, 5, 4, 8).cache_read("B")
    accesses = {operand.name: each for operand, (each,) in list_tensor_accesses(nest).items()}
    frames = list_frames(nest, "i_outer")
    assert list(accesses) == ["A", "B", "y"] and len(frames) == 9
    for frame, (column, row) in zip(frames, product(range(0, 20, 8), range(0, 10, 4))):
        expected = {
            "A": np.arange(50).reshape(10, 5)[row : row + 4],
            "B": np.arange(100).reshape(5, 20)[:, column : column + 8],
            "y": np.arange(200).reshape(10, 20)[row : row + 4, column : column + 8],
        }
        for name, (access, guards) in accesses.items():
            footprint = compute_footprint(get_row_major_offset(access), guards, frame)
            assert expand_intervals(footprint) == set(expected[name].flat)


@pytest.mark.parametrize("starts, length", [([3], 2), ([5], 17), ([1, 8, 15], 3), ([0], 35), ([6, 20], 2)])
def test_rectangles_cover_exactly_the_footprint(starts, length):
    grid, footprint = (
        OperandGrid(Operand("x", (5, 7), np.dtype("float32"))),
        Intervals(np.array(starts), length),
    )
    pixels = np.zeros((grid.height, grid.width), bool)
    for left, right, top, bottom in grid.cover_footprint(footprint):
        pixels[top:bottom, left:right] = True
    expected = np.isin(np.arange(35), list(expand_intervals(footprint))).reshape(5, 7)
    assert np.array_equal(pixels, expected.repeat(grid.height // 5, 0).repeat(grid.width // 7, 1))


def assemble_for(nest, triple, features, lane_count):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine("", features, opt=2)
    module = llvm.parse_assembly(emit_kernel(CpuKernel(anonymize(nest)[0], lane_count)))
    module.triple = triple
    return machine.emit_assembly(module)


@pytest.mark.parametrize(
    "isa, triple, features, lane_count",
    [
        ("x86", "x86_64-unknown-linux-gnu", "+avx2,+fma", 8),
        ("x86", "x86_64-unknown-linux-gnu", "+avx512f", 16),
        ("Arm", "aarch64-unknown-linux-gnu", "+neon", 4),
        ("Arm", "arm64-apple-darwin", "+neon", 4),
    ],
)
def test_instruction_counts_follow_the_register_tile(isa, triple, features, lane_count):
    for tile, has_spills in (((4, 2), False), ((12, 4), True)):
        nest = make_tiled_nest(50, 128, 64, tile[0], tile[1] * lane_count)  # with a tail of rows
        loop = find_inner_loop(assemble_for(nest, triple, features, lane_count))
        assert (loop.isa, loop.is_loop, loop.multiply_add_count) == (isa, True, prod(tile))
        assert (loop.spill_count > 0, loop.store_count) == (has_spills, 0)
        assert has_spills or sum(tile) - (isa == "Arm") <= loop.load_count <= sum(tile)  # ldp loads two


def test_the_reduction_loop_is_found_beside_a_longer_epilogue():
    b = wb.GraphBuilder()
    schedule = wb.lower(
        b.build(b.tanh(b.matmul(b.input("A", (48, 256)), b.input("B", (256, 64))))), threads=1
    )
    loop = find_inner_loop(assemble_nest(schedule, 0, schedule.nests[0]))
    assert loop.is_loop and loop.load_count > 0 and loop.store_count == 0


def test_x86_memory_operands_and_out_of_line_blocks():
    loop = find_inner_loop("""
    .L1:
        vfmadd231ps (%rax,%rcx,4), %ymm1, %ymm0
        vmovups %ymm0, 32(%rdx)
        vmovups %ymm2, -8(%rsp)
        leaq 8(%rax), %rax
        prefetcht0 64(%rax)
        cmpq $4, (%rdi)
        jl .L1
    .L2:
        retq
        vfmadd231ps %ymm2, %ymm1, %ymm0
        jmp .L2""")
    counts = loop.multiply_add_count, loop.load_count, loop.store_count, loop.spill_count
    assert counts == (1, 2, 1, 1) and len(loop.instructions) == 7


def test_ptx_has_counts_but_no_spills():
    loop = find_inner_loop(""".version 8.0
    .visible .entry kernel(.param .u64 p) {
        ld.param.u64 %rd1, [p];
    $L__BB0_1:
        ld.global.nc.f32 %f1, [%rd1];
        ld.shared.v4.f32 {%f2, %f3, %f4, %f5}, [%r1];
        fma.rn.f32 %f6, %f1, %f2, %f6;
        mad.lo.s32 %r2, %r2, %r3, %r4;
        @%p1 bra $L__BB0_1;
        st.global.f32 [%rd1], %f6;
        ret;
    }""")
    counts = loop.multiply_add_count, loop.load_count, loop.store_count, loop.spill_count
    assert (loop.isa, counts) == ("PTX", (1, 2, 0, None))


def test_only_the_lines_that_a_primitive_changes_are_marked():
    plain = make_gemm_schedule(8, 8, 8).nests[0]
    assert [(line.loop, mark) for line, mark in mark_changes(plain.parallel("i"), plain) if mark] == [
        ("i", "changed")
    ]
    marks = {line.code: mark for line, mark in mark_changes(plain.split("j", 4), plain)}
    assert [marks[f"for {x}:"] for x in ("i in range(8)", "j in range(8)", "j_inner in range(4)")] == [
        "",
        "removed",
        "added",
    ]


def test_a_nest_and_a_schedule_render_as_html():
    assert 'unroll("i_inner")' in ParsedHtml(render_subject(make_tiled_nest(12, 32, 8, 6, 16))).text
    assert "for k in range(8):" in ParsedHtml(render_subject(make_gemm_schedule(4, 4, 8))).text
    schedule = wb.lower(wb.examples.squeezenet(size=32))
    assert f"and {schedule.nest_count - 12} more" in ParsedHtml(render_subject(schedule)).text
