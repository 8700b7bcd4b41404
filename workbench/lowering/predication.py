"""Finds a derivation's fallbacks: reductions that are read only as `select(condition, fallback, other)`.

Their tiles are predicated on that condition, so they cost almost nothing while it is false. This is only an
optimization: a backend that computes every tile gives the same values."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from workbench.expr.index import Index, IndexLike
from workbench.expr.scalar import Apply, Operand, Read, Scalar, const, select
from workbench.expr.traverse import find_reads, replace_subexpressions, walk_postorder
from workbench.lowering.buffers import BufferLayouts
from workbench.lowering.expansion import OpaqueNodes
from workbench.lowering.pipeline import PartitionedStage

FALLBACK = "fallback"  # the role of a predicated stage


def _find_select(body: Scalar, operand: Operand) -> tuple[Read, Read] | None:
    """Return the condition and the read of `operand`, if `body` reads `operand` only where that condition holds."""
    accesses = [read for read in find_reads(body) if read.operand is operand]
    for node in walk_postorder(body) if len(accesses) == 1 else ():
        match node:
            case Apply("select", (Read() as condition, _, other)) if not condition.indirect_indices:
                if all(
                    read.operand is not operand
                    for read in find_reads(replace_subexpressions(body, {node: other}))
                ):
                    return condition, accesses[0]
    return None


def _predicate_step(step: PartitionedStage, condition: Read, fallback_read: Read) -> PartitionedStage:
    """Return `step` with each statement's body as `select(condition, body, 0)`, or unchanged if the indices differ."""
    axes = {index: axis for axis, index in enumerate(fallback_read.subscripts)}
    if any(index.terms and index not in axes for index in condition.subscripts):
        return step

    def map_indices(target: Sequence[Index]) -> list[IndexLike]:
        return [target[axes[index]] if index.terms else index for index in condition.subscripts]

    statements = [
        replace(
            statement,
            body=select(
                condition.operand[map_indices(statement.target.subscripts)],
                statement.body,
                const(0, fallback_read.dtype),
            ),
        )
        for statement in step.statements
    ]
    return PartitionedStage(replace(step.lowered_stage, role=FALLBACK), statements)


def predicate_fallbacks(
    steps: Sequence[PartitionedStage | OpaqueNodes], buffers: BufferLayouts
) -> list[PartitionedStage | OpaqueNodes]:
    """Return `steps` with each fallback predicated and given the role `FALLBACK`."""
    fused = {index: step for index, step in enumerate(steps) if isinstance(step, PartitionedStage)}
    producers = {step.lowered_stage.stage.output: index for index, step in fused.items()}
    consumers: dict[Operand, list[Scalar]] = defaultdict(list)
    for step in fused.values():
        for operand in step.lowered_stage.stage.operands:
            consumers[operand].append(step.lowered_stage.stage.body)
    predicated = list(steps)
    for index, step in fused.items():
        output = step.lowered_stage.stage.output
        if (
            step.lowered_stage.nodes[0].op != "MemBound"
            or len(consumers[output]) != 1
            or not buffers.is_standalone(output)
        ):
            continue
        if not any(statement.reduction for statement in step.statements):
            continue
        if any(
            statement.store_mask or statement.target.operand is not output for statement in step.statements
        ):
            continue
        match = _find_select(consumers[output][0], output)
        if match and producers.get(match[0].operand, index) < index:
            predicated[index] = _predicate_step(step, *match)
    return predicated
