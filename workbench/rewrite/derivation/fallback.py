"""Keeps a derivation exact where it adds or drops multiplications by zero, since 0 times a non-finite value is NaN.

The derived graph tests that factor, and selects the operator's original stages if it contains a NaN or an
infinity. Otherwise the `cpu` backend skips those stages by predication."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import reduce as fold
from itertools import takewhile
from typing import NamedTuple

from workbench.expr.scalar import Operand, Piecewise, Read, Scalar, apply, reduce, select
from workbench.expr.stage import Stage, make_stage
from workbench.expr.traverse import Rewriter, walk_postorder
from workbench.graph.ops.registry import iterators
from workbench.rewrite.derivation.state import DerivationState


class StateWithFallback(NamedTuple):
    fallback: tuple[Stage, ...]  # the test and the operator's original stages
    state: DerivationState  # the derived stages, with their outputs renamed
    selects: tuple[Stage, ...]  # one for each output


def _get_original_core(start: DerivationState) -> Stage:
    return next(stage for stage in start.definition.stages if stage.output is start.focus)


def _changes_padding(start: DerivationState, state: DerivationState) -> bool:
    """Return whether `state` may multiply padding that the operator skips, or skip padding that it multiplies."""
    if not isinstance(_get_original_core(start).body.children[0], Piecewise):
        return state.drops_padding
    assert state.focus is not None
    stages = [
        *takewhile(lambda stage: stage.output is not state.focus, state.stages),
        state.get_stage(state.focus),
    ]
    return any(isinstance(node, Piecewise) for stage in stages for node in walk_postorder(stage.body))


def find_tested_operands(
    start: DerivationState, state: DerivationState, nonfinite: Collection[Operand] = ()
) -> list[Operand]:
    """Return the factors of `start` in which a non-finite value makes `state` differ from it.

    A factor that differs only in how it multiplies padding is included, unless it is a constant outside `nonfinite`."""
    if start.core is None or state.focus is None:
        return []
    operands = []
    for factor, other in zip(start.core.factors, start.core.factors[::-1]):
        multiplies_zeros = (
            bool(state.zero_extended - {factor.operand}) or other.operand in state.zero_extended
        )
        multiplies_padding = bool(other.guards) and (
            factor.operand not in start.foldable_operands or factor.operand in nonfinite
        )
        if factor.operand.dtype.kind == "f" and (
            multiplies_zeros or (multiplies_padding and _changes_padding(start, state))
        ):
            operands.append(factor.operand)
    return list(dict.fromkeys(operands))


def _rename_operands(stages: Sequence[Stage], renamed: Mapping[Operand, Operand]) -> tuple[Stage, ...]:
    def rename_read(node: Scalar) -> Scalar | None:
        return (
            Read(renamed.get(node.operand, node.operand), node.subscripts) if isinstance(node, Read) else None
        )

    rewriter = Rewriter(replace=rename_read)
    return tuple(Stage(renamed.get(s.output, s.output), s.iterators, rewriter(s.body)) for s in stages)


def add_fallback(
    start: DerivationState, state: DerivationState, tested: Sequence[Operand]
) -> StateWithFallback:
    """Return `state`, a derivation of `start`, with a fallback for non-finite values in `tested`."""

    def add_suffix(operand: Operand, suffix: str) -> Operand:
        return Operand(start.generate_name(f"{operand.name}_{suffix}"), operand.shape, operand.dtype)

    direct = {stage.output: add_suffix(stage.output, "direct") for stage in start.stages}
    derived = {output: add_suffix(output, "derived") for output in start.definition.outputs}
    probes = []
    for operand in tested:
        axes = iterators(operand.shape)
        probes.append(
            make_stage(add_suffix(operand, "probe").name, (), reduce("sum", axes, operand[axes] * 0.0))
        )
    is_nan = (apply("ne", probe.output[()], 0.0) for probe in probes)
    flag = make_stage(start.generate_name("nonfinite"), (), fold(lambda a, b: apply("or", a, b), is_nan))
    # The test precedes the contraction, so that a backend can predicate the contraction on it.
    index = [stage.output for stage in start.stages].index(_get_original_core(start).output)
    stages = [*start.stages[:index], *probes, flag, _get_original_core(start), *start.stages[index + 1 :]]
    selects = []
    for output in start.definition.outputs:
        at = start.get_stage(output).iterators
        selects.append(Stage(output, at, select(flag.output[()], direct[output][at], derived[output][at])))
    focus = state.focus and derived.get(state.focus, state.focus)
    renamed = replace(state, stages=_rename_operands(state.stages, derived), focus=focus)
    return StateWithFallback(_rename_operands(stages, direct), renamed, tuple(selects))
