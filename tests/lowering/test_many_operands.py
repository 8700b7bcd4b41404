"""Compiling operators of many operands or results takes work in proportion to their number."""

import cProfile
import functools
import re

import numpy as np
import pytest

import workbench as wb
from tests.support.oracle import make_random_array
from workbench.backends.cuda.codegen.module import CudaCode
from workbench.schedule.gpu.target import GPU
from workbench.schedule.machine import host
from workbench.schedule.plan import make_plan

BUILDERS = {
    "Sum": lambda b, xs: [b.sum(*xs)],
    "Concat": lambda b, xs: [b.concat(*xs, axis=0)],
    "Concat of results": lambda b, xs: [b.concat(*map(b.relu, xs), axis=0)],
    "Split": lambda b, xs: b.split(b.input("all", (len(xs), 8)), split=[1] * len(xs), axis=0),
    "chain": lambda b, xs: [functools.reduce(b.add, xs)],
}


def build_graph(name, operand_count):
    b = wb.GraphBuilder()
    return b.build(*BUILDERS[name](b, [b.input(f"x{index}", (8,)) for index in range(operand_count)]))


def count_planning_calls(graph):
    with cProfile.Profile() as profile:
        make_plan(graph, host())
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("name", BUILDERS)
def test_planning_is_linear(name):
    first_count = 500 if name == "Concat of results" else 150  # past the size at which fusion stops trying
    small, large = (
        count_planning_calls(build_graph(name, count)) for count in (first_count, 2 * first_count)
    )
    assert large < 2.15 * small


def test_kernel_size_does_not_grow_with_the_operand_count():
    graph = build_graph("Sum", 1000)
    assert (
        max(len(launch.pointers) for step in make_plan(graph, host()).steps for launch in step.launches) < 40
    )
    parameter_lists = re.findall(r"__global__[^{]*", CudaCode(graph, GPU).source)
    assert 0 < max(parameters.count("*") for parameters in parameter_lists) < 40


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("op", ["sum", "mean", "max", "min"])
def test_split_expression_gives_the_same_values(op, dtype):
    shapes = [(5,)] * 40 + [(3, 1)] * 40 + [()] * 40 + [(1, 3, 5)] * 3
    inputs = {
        f"x{index}": make_random_array(*shape, dtype=dtype, seed=index) for index, shape in enumerate(shapes)
    }
    b = wb.GraphBuilder()
    graph = b.build(y=getattr(b, op)(*(b.input(name, x.shape, dtype) for name, x in inputs.items())))
    expected = getattr(np, op)(np.broadcast_arrays(*(x.astype(float) for x in inputs.values())), axis=0)
    np.testing.assert_allclose(wb.run(graph, inputs)["y"], expected, rtol=np.finfo(dtype).eps, atol=1e-5)
