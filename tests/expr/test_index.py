"""Properties of the index algebra: simplification preserves values, and bounds contain every value."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench import WorkbenchError
from workbench.expr.evaluate import GridEvaluator
from workbench.expr.index import (
    Iterator,
    as_index,
    compute_guarded_bounds,
    delinearize_index,
    linearize_indices,
    make_guard,
)
from workbench.expr.scalar import FLOAT32, Operand
from workbench.expr.stage import Draft

AXES = Iterator("i", 6), Iterator("j", 4), Iterator("k", 3)
VALUES = np.indices([axis.extent for axis in AXES])
NUMBERS, DIVISORS = st.integers(-13, 13), st.sampled_from([1, 2, 3, 4, 6, 8, 12, 24])

# Pairs of an index and its value at every point, which is computed independently in NumPy.
INDICES = st.recursive(
    st.sampled_from([(as_index(axis), values) for axis, values in zip(AXES, VALUES)]),
    lambda children: st.one_of(
        st.builds(lambda a, b, n: (a[0] * n + b[0], a[1] * n + b[1]), children, children, NUMBERS | DIVISORS),
        st.builds(lambda a, n: (n - a[0], n - a[1]), children, NUMBERS),
        st.builds(lambda a, n: (a[0] // n, a[1] // n), children, DIVISORS),
        st.builds(lambda a, n: (a[0] % n, a[1] % n), children, DIVISORS),
    ),
    max_leaves=6,
)


@settings(max_examples=600)
@given(INDICES)
def test_simplification_preserves_values(pair):
    index, values = pair
    assert (
        GridEvaluator({axis: range(axis.extent) for axis in AXES}, {}).evaluate_index(index) == values
    ).all()
    assert index.bounds[0] <= values.min() and values.max() <= index.bounds[1]


@settings(max_examples=300)
@given(INDICES, INDICES, st.integers(1, 9), NUMBERS, DIVISORS)
def test_guarded_bounds_contain_values_where_guard_holds(guarded, other, extent, shift, divisor):
    is_valid = (guarded[1] >= 0) & (guarded[1] < extent)
    for index, values in (other, ((shift - guarded[0]) // divisor, (shift - guarded[1]) // divisor)):
        low, high = compute_guarded_bounds(index, [make_guard(guarded[0], extent)])
        assert ((low <= values) & (values <= high))[is_valid].all()


@pytest.mark.parametrize("shape", list(product([1, 2, 5], repeat=3)))
def test_linearize_inverts_delinearize(shape):
    offset = Iterator("n", int(np.prod(shape)))
    assert offset.extent == 1 or linearize_indices(delinearize_index(offset, shape), shape) is as_index(
        offset
    )


def test_division_recovers_split_axes():
    i, j, _ = AXES
    assert ((4 * i + j) // 4, (4 * i + j) % 4) == (as_index(i), as_index(j))


def test_out_of_bounds_read_raises():
    x, i = Operand("x", (6,), FLOAT32), AXES[0]
    with pytest.raises(WorkbenchError, match=r"x\[i \+ 1\] reads positions 1 to 6"):
        Draft([x]).stage("y", [i], x[i + 1])
    assert Draft([x]).stage("y", [i], x.padded([i + 1], 0)).shape == (6,)
