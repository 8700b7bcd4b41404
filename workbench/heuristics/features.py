"""The nine features that a branch can test, for an m×k by k×n GEMM with batch size b.

They are float32 and rounded as Arm rounds them, so a shape near a threshold takes the same branch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench.support.errors import WorkbenchError

Floats = NDArray[np.float32]
MAX_SIZE = 2**32 - 1


class Shape(NamedTuple):
    """A batch of b GEMMs, each of an m×k matrix and a k×n matrix."""

    m: int
    n: int
    k: int
    b: int = 1


_FORMULAS: dict[str, Callable[[Floats, Floats, Floats, Floats], ArrayLike]] = {
    "m": lambda m, n, k, b: m,
    "n": lambda m, n, k, b: n,
    "k": lambda m, n, k, b: k,
    "b": lambda m, n, k, b: b,
    "r_mn": lambda m, n, k, b: m / n,
    "r_mk": lambda m, n, k, b: m / k,
    "r_nk": lambda m, n, k, b: n / k,
    "r_mnk": lambda m, n, k, b: m / (n / k),
    "workload": lambda m, n, k, b: (m * n * b).astype(np.float64) / 20,
}
FEATURES = tuple(_FORMULAS)


def validate_size(name: str, size: ArrayLike) -> NDArray[np.int64]:
    """Return `size`, a scalar or an array, as int64. Raise unless each element fits Arm's unsigned integers."""
    array = np.asarray(size)
    invalid = array
    if array.dtype.kind in "iuf":
        invalid = array[(array < 0) | (array > np.float64(MAX_SIZE)) | (array != np.floor(array))]
    if invalid.size:
        raise WorkbenchError(f"{name} must be an integer from 0 to {MAX_SIZE:,}, got {invalid.item(0)!r}.")
    return array.astype(np.int64, copy=False)


def validate_shapes(shapes: ArrayLike) -> NDArray[np.int64]:
    """Convert `shapes`, rows of (m, n, k) or (m, n, k, b), to an array with four columns."""
    try:
        rows = [Shape(*row) for row in np.asarray(shapes, object).tolist()]
    except TypeError:
        raise WorkbenchError(f"Pass each shape as (m, n, k) or (m, n, k, b), got {shapes!r:.80}.") from None
    return validate_size("A size", rows).reshape(-1, 4)


def feature_values(m: ArrayLike, n: ArrayLike, k: ArrayLike, b: ArrayLike = 1) -> dict[str, Floats]:
    """Every feature by name, for sizes that broadcast together. A zero size gives infinity or NaN."""
    sizes = [validate_size(name, size).astype(np.float32) for name, size in zip(Shape._fields, (m, n, k, b))]
    try:
        return compute_features(*np.broadcast_arrays(*sizes))
    except ValueError as error:
        shapes = ", ".join(str(size.shape) for size in sizes)
        raise WorkbenchError(f"m, n, k and b must broadcast together, but have shapes {shapes}.") from error


def compute_features(*sizes: Floats) -> dict[str, Floats]:
    """Compute every feature of `sizes`, which are float32 arrays of equal shape."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return {name: np.asarray(formula(*sizes), np.float32) for name, formula in _FORMULAS.items()}


def format_float32(value: float) -> str:
    """Return the shortest text that parses to `value` as float32, with a point and no exponent: `10.`, `199.12`."""
    return np.format_float_positional(np.float32(value))
