"""Splits an elementwise stage with many operands, such as a Sum of thousands, into stages of bounded size.

Register allocation is superlinear in the size of a kernel, and a GPU kernel takes a limited number of pointers."""

from workbench.expr.scalar import Apply, Scalar
from workbench.expr.stage import Stage, make_stage
from workbench.graph.naming import NameGenerator

MAX_OPERANDS = 32  # tensors that one stage reads; a stage with fewer is left as it is


def split_large_expression(stage: Stage, names: NameGenerator) -> list[Stage] | None:
    """Return the stages of its subexpressions and then `stage` reading them, or None if `stage` is small.

    The operations keep their order, so the values do not change."""
    if len(stage.operands) <= MAX_OPERANDS or not isinstance(stage.body, Apply):
        return None
    stages: list[Stage] = []
    rewritten: dict[Scalar, Scalar] = {}

    def count_operands(value: Scalar) -> int:
        return len(Stage(stage.output, stage.iterators, value).operands)

    def rewrite(value: Scalar) -> Scalar:
        if isinstance(value, Apply) and value not in rewritten:
            result: Scalar = Apply(value.op, tuple(map(rewrite, value.args)), value.dtype)
            if value is not stage.body and count_operands(result) > MAX_OPERANDS // 2:
                iterators = [i for i in stage.iterators if i in result.iterators]
                stages.append(
                    make_stage(names.generate_name(f"{stage.output.name}.partial"), iterators, result)
                )
                result = stages[-1].output[iterators]
            rewritten[value] = result
        return rewritten.get(value, value)

    body = rewrite(stage.body)
    return [*stages, Stage(stage.output, stage.iterators, body)]
