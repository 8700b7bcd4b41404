"""The disk cache of CPU programs: a hit plans nothing, and never gives another graph's results."""

import shutil

import numpy as np
import pytest

import workbench as wb
from tests.support.oracle import assert_outputs_close, make_random_array, run_onnxruntime
from workbench.backends.cpu.runtime import program as cpu_program


@pytest.fixture
def plan_calls(monkeypatch, tmp_path):
    """The graphs that have been planned, with an empty cache."""
    graphs, make_schedule = [], cpu_program.make_cpu_schedule

    def record_call(graph, *arguments, **keywords):
        graphs.append(graph)
        return make_schedule(graph, *arguments, **keywords)

    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    monkeypatch.setattr(cpu_program, "make_cpu_schedule", record_call)
    return graphs


def build_network(seed=0, scale=2.0, first_weight=None):
    builder = wb.GraphBuilder()
    x, weights = builder.input("x", (1, 35, 4, 4)), make_random_array(35, 35, 3, 3, seed=seed) / 18
    weights[0, 0, 0, 0] = first_weight or weights[0, 0, 0, 0]
    y = builder.conv(x, weights, pads=1)
    x = builder.hardmax(builder.mul(x, scale))
    for index in range(5):
        x = builder.softmax(builder.matmul(x, make_random_array(4, 4, seed=seed + index)))
    return builder.build(y=y, z=x)


def compile_checked(graph, **options):
    program, inputs = wb.compile(graph, **options), wb.sample_inputs(graph)
    assert_outputs_close(program(inputs), run_onnxruntime(wb.to_onnx(graph), inputs))
    return program


def test_other_weights_reuse_the_cached_program(plan_calls):
    first, second = compile_checked(build_network(seed=0)), compile_checked(build_network(seed=9))
    assert plan_calls == [first.graph]
    assert [(k.name, k.detail, k.source) for k in second.kernels] == [
        (k.name, k.detail, k.source) for k in first.kernels
    ]
    assert {node for kernel in second.kernels for node in kernel.nodes} == set(second.graph.nodes)
    assert [str(nest) for nest in second.schedule.nests] == [str(nest) for nest in first.schedule.nests]


@pytest.mark.parametrize("change", [{"scale": -2.0}, {"first_weight": np.inf}])
def test_values_that_decide_the_code_are_in_the_key(plan_calls, change):
    compile_checked(build_network())
    compile_checked(build_network(**change))
    assert len(plan_calls) == 2


def test_threads_and_tiles_are_not_served_from_another_entry(plan_calls):
    for options in ({"threads": 1}, {"threads": 2}, {"threads": 2, "tile": (2, 8)}):
        compile_checked(build_network(), **options)
    assert len(plan_calls) == 3


def test_evicted_kernel_source_is_a_cache_miss(plan_calls, tmp_path):
    compile_checked(build_network())
    shutil.rmtree(tmp_path / "sources")
    compile_checked(build_network())
    assert len(plan_calls) == 2
