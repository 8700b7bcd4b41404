"""Tests that a kernel runs and is checked alone, and that a timing claims no difference inside its noise."""

from dataclasses import replace

import pytest

import workbench as wb
from workbench.backends.cpu.runtime.jit import emit_assembly
from workbench.draw.schedule.assembly import find_inner_loop
from workbench.expr.index import make_guard
from workbench.measure import hardware
from workbench.measure.kernel_isolation import IsolatedKernels, list_groups
from workbench.measure.nest_benchmark import NestBenchmark, NestMeasurement
from workbench.measure.timing import Timing
from workbench.schedule.machine import host


@pytest.mark.parametrize(
    "graph",
    [wb.examples.residual_block(8, 10), wb.examples.transformer(length=32, width=64, heads=4, layers=1)],
    ids=lambda graph: graph.name,
)
def test_each_isolated_kernel_has_the_code_that_it_has_in_the_network_and_verifies(graph):
    program = wb.compile(graph, threads=2)
    for group, kernel in zip(list_groups(program.schedule), program.kernels, strict=True):
        kernels = IsolatedKernels(program.schedule, [group])
        isolated = kernels.compile_program()
        assert [each.source for each in isolated.kernels] == [kernel.source]
        assert kernels.verify_program(isolated).ok


def test_a_kernel_whose_result_is_unused_still_runs():
    schedule = wb.lower(wb.examples.residual_block(4, 6), auto_schedule=False)
    kernels = IsolatedKernels(
        schedule, [next(x for x in list_groups(schedule) if x.nodes[0].op == "ReduceMax")]
    )
    assert kernels.verify_program(kernels.compile_program()).ok


def test_a_kernel_that_skips_terms_is_a_mismatch():
    schedule = wb.lower(wb.examples.residual_block(4, 6), auto_schedule=False)
    group = max(list_groups(schedule), key=lambda group: group.flops)
    kernels, (entry,) = IsolatedKernels(schedule, [group]), group.entries
    first_term = make_guard(entry.nest.loops[-1].iterator, 1)
    broken = replace(entry.nest, computation=replace(entry.nest.computation, term_guards=(first_term,)))
    step = replace(
        kernels.schedule.steps[0], entries=(replace(entry, choice=replace(entry.choice, nest=broken)),)
    )
    program = wb.compile(kernels.schedule.graph, schedule=replace(kernels.schedule, steps=(step,)))
    assert kernels.verify_program(program).mismatch


def test_compute_at_in_a_network_includes_the_absorbed_kernel():
    b = wb.GraphBuilder()
    x = b.input("x", (8, 16))
    for _ in range(6):
        x = b.tanh(x)
    schedule = wb.lower(b.build(x), auto_schedule=False)
    benchmark, nest = NestBenchmark(schedule, 3, lambda: wb.lower(schedule.graph)), schedule.nests[3]
    producer = nest.operands[1].name
    measurement = benchmark.measure_nest(nest.compute_at(producer, nest.loop_names[0]))
    assert benchmark.nest_indices == [3] and not benchmark.runs_whole_graph
    assert measurement.verification.ok and measurement.absorbed == (producer,)


@pytest.mark.parametrize(
    "times, expected",
    [
        ((1.01, 1.02, 1.01, 1.02, 1.02), "no difference"),
        ((0.9, 1.1, 1.2, 1.1, 1.3), "no difference"),
        ((1.1, 1.2, 1.1, 1.1, 1.3), "1.1× slower"),
        ((0.5, 0.5, 0.4, 0.6, 0.5), "2× faster"),
        ((8, 8, 0.9, 8, 8), "8× slower"),
        ((8, 0.5, 0.9, 8, 8), "too noisy to tell"),
    ],
)
def test_comparison_states_only_what_the_rounds_establish(times, expected):
    assert NestMeasurement(None, Timing(times), Timing((1.0,) * 5), times).comparison == expected


def test_caches_are_read_from_the_system_or_labeled_nominal(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "_CACHE_DIRECTORY", tmp_path)
    assert [cache.is_nominal for cache in hardware.detect_caches(host())] == [True, True]
    for index, values in enumerate([("Data", 1, "48K"), ("Instruction", 1, "32K"), ("Unified", 2, "2048K")]):
        (tmp_path / f"index{index}").mkdir()
        for name, value in zip(("type", "level", "size"), values):
            (tmp_path / f"index{index}" / name).write_text(f"{value}\n")
    assert hardware.detect_caches(host()) == [("L1", 48 << 10, False), ("L2", 2 << 20, False)]


def test_the_peak_loop_keeps_all_of_its_multiply_adds_in_registers():
    target = host(1)
    if target.name == "baseline":
        pytest.skip("This processor has no fused multiply-add.")
    chain_count = target.registers * 3 // 4
    loop = find_inner_loop(emit_assembly(hardware._emit_peak_loop(target.vector_bytes // 4, chain_count)))
    assert (loop.multiply_add_count, loop.load_count, loop.spill_count) == (chain_count, 0, 0)
    assert hardware.measure_peak_rate(target).basis == "measured on one core"
