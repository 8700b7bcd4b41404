"""Axis declarations, through which layout inference runs any operator on transposed tensors.

A declaration assigns a variable to each axis of each tensor, and axes that share a variable must move together. An
axis order is an ordering of the variables, so it permutes every tensor at once; attributes that name axes are then
remapped. Each operator calls `declare_axes` beside its definition, with the building blocks in this module."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from workbench.expr.scalar import Shape
from workbench.graph.ops.layouts import Permutation, apply_permutation, invert_permutation
from workbench.graph.ops.registry import OPERATORS, Attrs, normalize_axes

AxisOrder = tuple[int, ...]
AxisVariables = tuple[int, ...]  # one variable for each axis of a tensor


@dataclass(frozen=True, eq=False)
class AxisConstraints:
    """The axis variables of a node's inputs and then its outputs. Their ascending order is the current layout."""

    tensors: tuple[AxisVariables, ...]
    is_allowed: Callable[[AxisOrder], bool] = lambda _: True
    broadcasts: bool = False  # whether operands of lower rank align at the last axis
    preferred_orders: tuple[AxisOrder, ...] = ()  # tried before any other

    @cached_property
    def current_order(self) -> AxisOrder:
        return tuple(sorted({variable for tensor in self.tensors for variable in tensor}))


@dataclass(frozen=True)
class AxisRemapContext:
    """The old attributes and shapes of a node, and the new permutation of each tensor. Inputs precede outputs."""

    attrs: Attrs
    shapes: Sequence[Shape]
    permutations: Sequence[Permutation]
    axis_order: AxisOrder


ConstraintBuilder = Callable[[Sequence[Shape], Attrs], AxisConstraints]
AttrRemapper = Callable[[AxisRemapContext, Any], Any]  # from an attribute's old value to its new value


@dataclass(frozen=True)
class AxisDeclaration:
    """The arguments of `declare_axes`."""

    build_constraints: ConstraintBuilder
    attrs: Mapping[str, AttrRemapper]
    rewrite_node: Callable[[AxisRemapContext], tuple[str, Attrs]] | None = None


_DECLARATIONS: dict[str, AxisDeclaration] = {}


def declare_axes(
    op: str,
    build_constraints: ConstraintBuilder,
    /,
    rewrite_node: Callable[[AxisRemapContext], tuple[str, Attrs]] | None = None,
    **remappers: AttrRemapper,
) -> None:
    """Declare how the axes of `op` move when its tensors are transposed.

    `remappers` has a function for each attribute that depends on the axis order. Where attributes change together,
    `rewrite_node` returns the new operator and all of its attributes instead."""
    _DECLARATIONS[op] = AxisDeclaration(build_constraints, remappers, rewrite_node)


def get_axis_declaration(op: str) -> AxisDeclaration | None:
    """Return the declaration of `op`, or the default for its kind.

    Return None for an operator that has a layout attribute instead, or whose tensors cannot be permuted."""
    return _DECLARATIONS.get(op) or _KIND_DEFAULTS.get(OPERATORS[op].kind)


@lru_cache(maxsize=1 << 14)
def compute_permutation(variables: AxisVariables, axis_order: AxisOrder) -> Permutation:
    """Return the permutation that puts the axes of a tensor with these `variables` in `axis_order`."""
    return tuple(sorted(range(len(variables)), key=lambda axis: axis_order.index(variables[axis])))


def fill_default_attrs(op: str, attrs: Attrs) -> dict[str, Any]:
    return {**OPERATORS[op].defaults, **attrs}


def remap_operator(
    op: str, attrs: Attrs, shapes: Sequence[Shape], constraints: AxisConstraints, axis_order: AxisOrder
) -> tuple[str, Attrs]:
    """Return the operator and attributes that compute the same values on tensors permuted to `axis_order`."""
    declaration = get_axis_declaration(op)
    assert declaration is not None
    if not declaration.attrs and not declaration.rewrite_node:
        return op, attrs
    permutations = [compute_permutation(variables, axis_order) for variables in constraints.tensors]
    context = AxisRemapContext(fill_default_attrs(op, attrs), shapes, permutations, axis_order)
    if declaration.rewrite_node:
        return declaration.rewrite_node(context)
    remapped = {name: remap(context, context.attrs[name]) for name, remap in declaration.attrs.items()}
    return op, dict(attrs) | {name: value for name, value in remapped.items() if value != context.attrs[name]}


# Constraint builders


def align_axes(shapes: Sequence[Shape], _: Attrs) -> AxisConstraints:
    """Give corresponding axes of all tensors one variable, aligned at the last axis as in broadcasting."""
    rank = len(shapes[-1])
    return AxisConstraints(tuple(tuple(range(rank - len(shape), rank)) for shape in shapes), broadcasts=True)


def pin_trailing_axes(shapes: Sequence[Shape], first_axis: int) -> AxisConstraints:
    """Align axes as in broadcasting, and keep those from `first_axis` onward last and in order."""
    rank = max(map(len, shapes))
    tensors = tuple(
        tuple(min(axis, first_axis) for axis in range(rank - len(shape), rank)) for shape in shapes
    )
    return AxisConstraints(tensors, lambda axis_order: axis_order[-1:] == (first_axis,), broadcasts=True)


def drop_axes(attribute: str) -> ConstraintBuilder:
    """Return the builder for an output that, if its rank is lower, lacks the input axes listed in `attribute`."""

    def build_constraints(shapes: Sequence[Shape], attrs: Attrs) -> AxisConstraints:
        input_axes = tuple(range(len(shapes[0])))
        has_lower_rank = len(shapes[1]) < len(input_axes)
        dropped = normalize_axes(attrs[attribute], len(input_axes)) if has_lower_rank else []
        if not dropped and has_lower_rank:  # an empty list means all axes, or for Squeeze all of size 1
            dropped = [axis for axis in input_axes if shapes[0][axis] == 1 or not shapes[1]]
        return AxisConstraints((input_axes, tuple(axis for axis in input_axes if axis not in dropped)))

    return build_constraints


def insert_axes(attribute: str) -> ConstraintBuilder:
    """Return the builder for an output that adds the axes listed in `attribute` to those of each input."""

    def build_constraints(shapes: Sequence[Shape], attrs: Attrs) -> AxisConstraints:
        output_axes = tuple(range(len(shapes[-1])))
        inserted = normalize_axes(attrs[attribute], len(output_axes))
        input_axes = tuple(axis for axis in output_axes if axis not in inserted)
        return AxisConstraints((*[input_axes] * (len(shapes) - 1), output_axes))

    return build_constraints


# Attribute remappers


def _remap_axes(permutation: Permutation, axes: Any) -> Any:
    new_axes = invert_permutation(permutation)
    return new_axes[axes] if isinstance(axes, int) else axes and tuple(new_axes[axis] for axis in axes)


def remap_input_axes(context: AxisRemapContext, axes: Any) -> Any:
    """Remap one axis, or a list of axes, of the first input."""
    return _remap_axes(context.permutations[0], axes)


def remap_output_axes(context: AxisRemapContext, axes: Any) -> Any:
    """Remap one axis, or a list of axes, of the output."""
    return _remap_axes(context.permutations[-1], axes)


def remap_per_axis_values(context: AxisRemapContext, values: Any) -> Any:
    """Permute a list with one value per input axis, or several such lists concatenated.

    If the node has an `axes` attribute, `values` follows that list and is unchanged."""
    permutation = context.permutations[0]
    if context.attrs.get("axes") is not None or not permutation:
        return values
    starts = range(0, len(values), len(permutation))
    return tuple(values[start + axis] for start in starts for axis in permutation)


def remap_output_shape(context: AxisRemapContext, _: Any) -> Shape:
    return apply_permutation(context.shapes[-1], context.permutations[-1])


_KIND_DEFAULTS = {
    "elementwise": AxisDeclaration(align_axes, {}),
    "reduction": AxisDeclaration(drop_axes("axes"), {"axes": remap_input_axes}),
}
