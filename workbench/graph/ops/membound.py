"""MemBound: an operator with any list of stages. Derivation uses it for work that no library kernel computes.

Its attributes are the stages themselves, serialized as a table by `expr/serialization.py`."""

from workbench.expr.scalar import Operand
from workbench.expr.serialization import TableEntry, decode_definition, encode_definition
from workbench.expr.stage import Definition, Draft
from workbench.graph.ops.registry import Attrs, Ints, operator, require


def build_membound_attrs(definition: Definition) -> Attrs:
    """Return the attributes of a MemBound that computes `definition`. Its inputs must match `definition.inputs`."""
    parts, results = encode_definition(definition)
    return {"operands": tuple(x.name for x in definition.inputs if x), "parts": parts, "results": results}


@operator("MemBound", "formula")
def membound(
    draft: Draft, *x: Operand, operands: tuple[str, ...], parts: tuple[TableEntry, ...], results: Ints
) -> list[Operand]:
    require(len(x) == len(operands) and all(x), f"Expected {len(operands)} operand(s), none omitted.")
    return decode_definition(draft, x, parts, results)
