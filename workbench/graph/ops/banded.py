"""The two matrix multiplications of banded attention: row i pairs with rows i + dilation·(j - width), j ≤ 2·width.

G2BMM (general to band) computes the band of `a @ b.T`, and GBMM multiplies a band by `b`. Rows outside `b` are 0."""

from collections.abc import Sequence

from workbench.expr.index import Iterator
from workbench.expr.scalar import Operand, Shape, reduce
from workbench.expr.stage import Draft
from workbench.graph.ops.axes import declare_axes
from workbench.graph.ops.matmul import pin_matrix_axes
from workbench.graph.ops.registry import Attrs, iterators, operator, require

_MAX_ATTRIBUTE_VALUE = 1 << 24  # keeps width * dilation within 64 bits


def _resolve_band_attrs(shapes: Sequence[Shape], attrs: Attrs) -> Attrs:
    require(
        min(map(len, shapes)) >= 3 and shapes[0][:-1] == shapes[1][:-1],
        "a and b must have shapes (batch, ..., rows, columns) that differ only in their columns, "
        f"got {shapes[0]} and {shapes[1]}.",
    )
    for name, value in attrs.items():
        require(
            name in ("width", "dilation"), f"The operator has no attribute {name!r}, only width and dilation."
        )
        min_value = int(name == "dilation")
        require(
            isinstance(value, int) and min_value <= value <= _MAX_ATTRIBUTE_VALUE,
            f"{name} must be an integer from {min_value} to 2^24, got {value!r}.",
        )
    return {"dilation": 1, **attrs}


def _resolve_gbmm_attrs(shapes: Sequence[Shape], attrs: Attrs) -> Attrs:
    return {**_resolve_band_attrs(shapes, attrs), "width": attrs.get("width", shapes[0][-1] // 2)}


@operator("G2BMM", "product", _resolve_band_attrs)
def g2bmm(draft: Draft, a: Operand, b: Operand, *, width: int, dilation: int = 1) -> Operand:
    require(a.shape == b.shape, f"a and b must have rows of equal length, got {a.shape} and {b.shape}.")
    batch, (i, k) = iterators(a.shape[:-2], "bcde"), iterators(a.shape[-2:], "ik")
    j = Iterator("j", 2 * width + 1)
    terms = a[[*batch, i, k]] * b.padded([*batch, i + dilation * (j - width), k], 0)
    return draft.stage("Y", [*batch, i, j], reduce("sum", [k], terms))


declare_axes("G2BMM", pin_matrix_axes)


@operator("GBMM", "product", _resolve_gbmm_attrs)
def gbmm(draft: Draft, a: Operand, b: Operand, *, dilation: int = 1, width: int = 0) -> Operand:
    require(
        a.shape[-1] == 2 * width + 1,
        f"The band a must have 2·width + 1 = {2 * width + 1} columns, got {a.shape[-1]}.",
    )
    batch, (i, j) = iterators(a.shape[:-2], "bcde"), iterators(a.shape[-2:], "ij")
    n = Iterator("n", b.shape[-1])
    terms = a[[*batch, i, j]] * b.padded([*batch, i + dilation * (j - width), n], 0)
    return draft.stage("Y", [*batch, i, n], reduce("sum", [j], terms))


declare_axes("GBMM", pin_matrix_axes)
