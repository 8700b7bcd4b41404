"""A conversion between dtypes is not a floating-point operation."""

import pytest

import workbench as wb
from tests.support.oracle import make_random_array


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_flops_do_not_depend_on_the_dtype(dtype):
    b = wb.GraphBuilder()
    matmul_output = b.matmul(b.input("x", (8, 16), dtype), make_random_array(16, 32, dtype=dtype))
    graph = b.build(b.cast(matmul_output, to="int32"))
    assert graph.flops == sum(kernel.flops for kernel in wb.compile(graph).kernels) == 2 * 8 * 16 * 32
