"""Formula: an operator that the user defines by writing its index expression."""

from workbench.expr.formula.parser import parse_formula
from workbench.expr.scalar import Operand
from workbench.expr.stage import Draft
from workbench.graph.ops.registry import operator


@operator("Formula", "formula")
def formula(
    draft: Draft,
    *x: Operand,
    text: str,
    operands: tuple[str, ...],
    numbers: tuple[tuple[str, float], ...] = (),
    extents: tuple[tuple[str, int], ...] = (),
    fill: float | None = None,
) -> Operand:
    return parse_formula(draft, text, dict(zip(operands, x)), dict(numbers), dict(extents), fill)
