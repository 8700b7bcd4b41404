"""Check each step of a rewrite on fixed inputs, by running its removed and added nodes on the same operands."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from workbench.backends.reference import Perturbation, ReferenceProgram, get_tensor_value
from workbench.comparison.arrays import compare_arrays, is_informative
from workbench.comparison.verification import sampling
from workbench.comparison.verification.checker import OutputPair, describe_uncompared
from workbench.comparison.verification.result import Verification
from workbench.comparison.verification.rounding import RoundingBounds, make_rounding_test
from workbench.comparison.verification.runners import compute_tolerances, make_runners
from workbench.graph.algorithms import find_live_nodes, sort_topologically
from workbench.graph.history import Result
from workbench.graph.ir import Graph, Node, Step, Tensor
from workbench.onnx_io.constant_folding import is_pure
from workbench.schedule.machine import host

Values = Mapping[str, Any]


def check_steps(result: Result, inputs: Values, seed: int, tolerance: float | None) -> Iterator[Verification]:
    check_each_step = (
        _check_sampled_steps if sampling.plan_sampling([result.original], seed) else _check_full_steps
    )
    for step_number, (step, verification) in enumerate(
        zip(result.steps, check_each_step(result, inputs, tolerance)), 1
    ):
        verification = replace(verification, inputs=inputs)
        yield verification if verification.ok else replace(verification, step=step, step_number=step_number)


def _find_pairs(step: Step, tolerance: float | None) -> list[OutputPair]:
    """Pair each tensor that `step` recomputes or replaces with its replacement and its tolerance."""
    before, after = (
        compute_tolerances(sort_topologically(nodes), tolerance) for nodes in (step.removed, step.added)
    )
    recomputed = {
        t: t for node in step.added if is_pure(node) for t in node.outputs if t in before and t.name
    }
    return [
        OutputPair(old, new, max(before.get(old, 0), after.get(new, 0)))
        for old, new in {**recomputed, **step.replaced}.items()
    ]


def _compare_pairs(
    pairs: Sequence[OutputPair], before: RoundingBounds, after: RoundingBounds, tolerance: float | None
) -> Verification:
    comparisons, uncompared = [], []
    for old, new, pair_tolerance in pairs:
        expected, actual = before.values[old.name], after.values[new.name]
        if tolerance is None:
            test = make_rounding_test(before, old.name, after, new.name, small_only=True)
            comparisons.append(compare_arrays(old.name, expected, actual, pair_tolerance, "element", test))
        else:
            comparisons.append(compare_arrays(old.name, expected, actual, pair_tolerance, "channel"))
        if (
            comparisons[-1].ok
            and comparisons[-1].size
            and not new.is_constant
            and not is_informative(expected)
        ):
            uncompared.append(old.name)
    is_inconclusive = pairs and len(uncompared) == len(pairs)
    return Verification(
        tuple(comparisons), inconclusive=describe_uncompared(uncompared) if is_inconclusive else ""
    )


def _run_nodes(
    graph: Graph, nodes: Sequence[Node], outputs: Sequence[Tensor], values: Values
) -> RoundingBounds:
    """Compute `outputs` with `nodes` alone, reading all other tensors from `values`."""
    subgraph = graph.extract_subgraph(sort_topologically(nodes), dict.fromkeys(outputs))
    program, inputs = ReferenceProgram(subgraph, host(1)), {t.name: values[t.name] for t in subgraph.inputs}

    def run(hook: Perturbation | None) -> Values:
        return program.probe(inputs, None, hook)

    return RoundingBounds(subgraph, run, run(None))


def _check_full_steps(result: Result, inputs: Values, tolerance: float | None) -> Iterator[Verification]:
    graph = result.original
    values = ReferenceProgram(graph, host(1)).trace(inputs)
    # In a run with finite outputs, a tensor that is all NaN or infinite is part of what the graph computes.
    is_conclusive = any(is_informative(get_tensor_value(tensor, values)) for tensor in graph.outputs)
    for step in result.steps:
        # Both versions read the same values, so that an earlier step's error is not attributed to this one.
        pairs = _find_pairs(step, tolerance)
        results = [tensor for node in step.added for tensor in node.outputs if tensor.name]
        before = _run_nodes(graph, step.removed if pairs else (), [pair.old for pair in pairs], values)
        after = _run_nodes(graph, step.added, results + [pair.new for pair in pairs], values)
        verification = _compare_pairs(pairs, before, after, tolerance)
        yield replace(verification, inconclusive="") if is_conclusive else verification
        values |= {tensor.name: after.values[tensor.name] for tensor in results if tensor.name not in values}


def _check_sampled_steps(result: Result, inputs: Values, tolerance: float | None) -> Iterator[Verification]:
    """For tensors too large to keep: sample each step's results, computed from `inputs` before and after it."""
    before, target = result.original, host(1)
    for step_number, step in enumerate(result.steps, 1):
        after, comparisons, reasons = result.graph_at(step_number), [], []
        for pair in _find_pairs(step, tolerance):
            cones = (
                replace(g, nodes=find_live_nodes(g.nodes, [t]), outputs=(t,))
                for g, t in zip((before, after), pair[:2])
            )
            runners = make_runners([ReferenceProgram(cone, target) for cone in cones], step_number)
            first, second = (
                RoundingBounds(runner.graph, partial(runner, inputs), runner(inputs)) for runner in runners
            )
            verification = _compare_pairs([pair], first, second, tolerance)
            comparisons.append(runners[0].locate_sample(verification.outputs[0], pair.old))
            reasons.append(verification.inconclusive)
        yield Verification(tuple(comparisons), inconclusive=reasons[0] if reasons and all(reasons) else "")
        before = after
