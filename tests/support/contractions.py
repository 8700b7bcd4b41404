"""Graphs of one contraction for the derivation tests, and Hypothesis strategies that draw them."""

from math import prod

import numpy as np
from hypothesis import strategies as st

import workbench as wb
from tests.support.oracle import make_random_array
from workbench.graph.ops.layouts import (
    KERNEL_LAYOUTS,
    ONNX_KERNEL_LAYOUTS,
    apply_permutation,
    compute_layout_permutation,
)
from workbench.support.arithmetic import ceil_div


def build_convolution(
    image,
    kernel,
    channels=3,
    filters=2,
    batch=1,
    op="Conv",
    dtype="float32",
    bias=False,
    constant=True,
    **attrs,
):
    """Build one convolution. Sizes are logical, in any layout. By default, `pads` preserves the image size."""
    group, rank = attrs.get("group", 1), len(image) + 2
    channel_sizes = (filters, channels // group) if op == "Conv" else (channels, filters // group)
    order = compute_layout_permutation(
        ONNX_KERNEL_LAYOUTS[op], attrs.get("kernel_layout", ONNX_KERNEL_LAYOUTS[op]), rank
    )
    shape = apply_permutation((*channel_sizes, *kernel), order)
    attrs.setdefault("pads", [size // 2 for size in kernel])
    b = wb.GraphBuilder()
    order = compute_layout_permutation("NCHW", attrs.get("layout", "NCHW"), rank)
    x = b.input("x", apply_permutation((batch, channels, *image), order), dtype)
    w = make_random_array(*shape, dtype=dtype) if constant else b.input("w", shape, dtype)
    return b.build(y=b.op(op, x, w, *[make_random_array(filters, dtype=dtype)] * bias, **attrs))


def build_band(op, length, width, dilation, batch=(2,), features=3, dtype="float32"):
    b = wb.GraphBuilder()
    right = b.input("b", (*batch, length, features), dtype)
    if op == "G2BMM":
        return b.build(y=b.g2bmm(b.input("a", right.shape, dtype), right, width=width, dilation=dilation))
    return b.build(y=b.gbmm(b.input("a", (*batch, length, 2 * width + 1), dtype), right, dilation=dilation))


def build_formula(text, dtype="int64", fill=None, **shapes):
    b = wb.GraphBuilder()
    operands = {name: b.input(name, shape, dtype) for name, shape in shapes.items()}
    return b.build(b.formula(text, fill=fill, **operands))


@st.composite
def convolutions(
    draw, ops=("Conv", "ConvTranspose"), dtypes=("int64",), ranks=(1, 1, 2, 2, 2, 3), constants=(False, True)
):
    op, rank = draw(st.sampled_from(ops)), draw(st.sampled_from(ranks))

    def draw_per_axis(*values):
        return [draw(st.sampled_from(values)) for _ in range(rank)]

    kernel = draw_per_axis(*(3, 1, 2, 4, 5, 6, 7, 9)[: (8, 6, 3)[rank - 1]])
    strides, dilations = draw_per_axis(1, 1, 2, 2, 3, 4), draw_per_axis(1, 1, 1, 2, 3, 4)
    before, after, image = (
        draw_per_axis(0, 1, 2, 4),
        draw_per_axis(0, 1, 2, 4),
        draw_per_axis(*(4, 1, 2, 3, 7, 10)[: 4 if rank > 2 else 6]),
    )
    attrs = {"strides": strides, "dilations": dilations, "pads": before + after}
    for axis in range(rank):
        min_size = (kernel[axis] - 1) * dilations[axis] + 1 - before[axis] - after[axis]
        image[axis] = max(
            image[axis], min_size if op == "Conv" else ceil_div(1 - min_size, strides[axis]) + 1
        )
    if op == "ConvTranspose":
        attrs["output_padding"] = [draw(st.integers(0, stride - 1)) for stride in strides]
    if draw(st.booleans()):
        attrs |= {"layout": "NHWC", "kernel_layout": draw(st.sampled_from(KERNEL_LAYOUTS))}
    group = draw(st.sampled_from([1, 1, 2, 3]))
    channels, filters, batch = (draw(st.sampled_from([2, 1, 3])) for _ in range(3))
    dtype, bias, constant = (
        draw(st.sampled_from(dtypes)),
        draw(st.booleans()),
        draw(st.sampled_from(constants)),
    )
    batch = batch if prod(image) < 200 else 1
    return build_convolution(
        image,
        kernel,
        channels * group,
        filters * group,
        batch,
        op,
        dtype,
        bias,
        constant,
        group=group,
        **attrs,
    )


@st.composite
def bands(draw, dtypes=("int64",)):
    sizes = draw(st.integers(1, 17)), draw(st.integers(0, 3)), draw(st.integers(1, 5))
    batch = draw(st.sampled_from([(2,), (1,), (2, 3)]))
    op, features = draw(st.sampled_from(["G2BMM", "GBMM"])), draw(st.sampled_from([3, 1, 4]))
    return build_band(op, *sizes, batch, features, draw(st.sampled_from(dtypes)))


@st.composite
def formulas(draw):
    """Draw a sum of products whose random indices go out of bounds at both ends of their tensors."""
    extents = st.sampled_from([2, 3, 1, 4, 5, 6])
    outputs = {name: draw(extents) for name in "ijl"[: draw(st.integers(1, 3))]}
    reduce_axes = {name: draw(extents) for name in "km"[: draw(st.integers(1, 2))]}

    def draw_index():
        names = draw(st.lists(st.sampled_from([*outputs, *reduce_axes]), min_size=1, max_size=3, unique=True))
        terms = " + ".join(f"{draw(st.sampled_from([1, 1, 1, -1, 2, 3]))} * {name}" for name in names)
        suffix = draw(st.sampled_from(["", "", "", "", " // 2", " % 3"]))
        return f"({terms} + {draw(st.sampled_from([0, 0, -1, 1, -2]))}){suffix}"

    shapes = {name: tuple(draw(st.lists(st.integers(1, 8), min_size=1, max_size=3))) for name in "AB"}
    first, second = draw(st.sampled_from(["AB", "AB", "AA"]))
    reads = " * ".join(f"{x}[{', '.join(draw_index() for _ in shapes[x])}]" for x in (first, second))
    free, bound = (
        ", ".join(f"{name} < {size}" for name, size in extents_by_name.items())
        for extents_by_name in (outputs, reduce_axes)
    )
    wrapped = draw(st.sampled_from(["{}", "{}", "{} * 2 + 1"])).format(f"sum[{bound}]({reads})")
    return build_formula(
        f"y[{free}] = {wrapped}", fill=0, **{x: shapes[x] for x in dict.fromkeys((first, second))}
    )


def have_equal_values(graph, other, backend="reference"):
    """Return whether `graph` and `other` agree on random inputs: exactly on integers, and within 1e-10 on float64."""
    inputs = {t.name: make_random_array(*t.shape, dtype=t.dtype, seed=n) for n, t in enumerate(graph.inputs)}
    expected, actual = wb.run(graph, inputs, "reference"), wb.run(other, inputs, backend)
    return list(expected) == list(actual) and all(
        array.shape == actual[name].shape and np.abs(array - actual[name]).max() < 1e-10
        for name, array in expected.items()
    )
