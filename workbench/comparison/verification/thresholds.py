"""Find the values at which a graph changes behavior, such as the bounds of Clip and the constants of comparisons."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from workbench.expr.evaluate import SampledTensor
from workbench.expr.scalar import COMPARISONS, Apply, Const, Operand, Scalar
from workbench.expr.stage import Stage
from workbench.expr.traverse import find_reads, walk_postorder
from workbench.graph.ir import Graph, Node, Tensor
from workbench.graph.ops import OPERATORS

_MAX_THRESHOLD = 1e15  # a larger bound is treated as infinity
_MAX_DEPTH = 32  # nodes that a value is traced back through
_ROUNDING = ("floor", "ceil", "round")
_DOMAIN_LIMITED = ("log", "sqrt")


class Threshold(NamedTuple):
    tensor: Tensor
    value: float
    is_comparison: bool  # the result exactly at `value` matters too


def trace_to_source(graph: Graph, tensor: Tensor, values: Any) -> tuple[Tensor, Any]:
    """Invert data movement and arithmetic with scalars. Return the earliest tensor, and its values that make
    `tensor` hold `values`."""
    for _ in range(_MAX_DEPTH):
        node = graph.producers.get(tensor)
        variables = [operand for operand in node.operands if not operand.is_constant] if node else []
        if node is None or node.is_opaque or len(variables) != 1:
            break
        is_first = variables[0] is node.inputs[0]
        if node.op in ("Add", "Sub", "Mul", "Div"):
            scalars = [float(t.value.item()) for t in node.operands if t.size == 1 and t.value is not None]
            if not scalars or not 0 < abs(scalars[0]) < np.inf or (node.op == "Div" and not is_first):
                break
            inverses = {
                "Add": values - scalars[0],
                "Sub": values + scalars[0] if is_first else scalars[0] - values,
                "Mul": values / scalars[0],
                "Div": values * scalars[0],
            }
            values = inverses[node.op]
        elif node.op == "Neg":
            values = -values
        elif not is_first or not (
            node.op in ("Cast", "Abs", "Relu") or OPERATORS[node.op].kind == "movement"
        ):
            break
        tensor = variables[0]
    return tensor, values


def _find_branches(stages: Sequence[Stage]) -> list[Apply]:
    primitives = (*COMPARISONS, *_ROUNDING, *_DOMAIN_LIMITED, "min", "max")
    subexpressions = (expression for stage in stages for expression in walk_postorder(stage.body))
    return [
        expression
        for expression in subexpressions
        if isinstance(expression, Apply) and expression.op in primitives
    ]


def _get_bounds(expression: Scalar, tensors: dict[Operand, Tensor]) -> set[float]:
    """The minimum and the maximum of a literal or a constant operand. Empty for any other expression."""
    while isinstance(expression, Apply) and expression.op == "cast":
        expression = expression.args[0]
    if isinstance(expression, Const):
        return {float(expression.value)}
    tensor = tensors.get(getattr(expression, "operand", None))  # type: ignore[arg-type]
    if tensor is None or tensor.value is None or not tensor.size:
        return set()
    return {float(tensor.value.min()), float(tensor.value.max())}


def _find_node_thresholds(node: Node, branches: Sequence[Apply]) -> Iterator[Threshold]:
    assert node.definition is not None
    tensors = {x: tensor for x, tensor in zip(node.definition.inputs, node.inputs) if x and tensor}
    for branch in branches:
        for variable, other in zip(branch.args, branch.args[::-1]):
            bounds = {0.0} if branch.op in _DOMAIN_LIMITED else _get_bounds(other, tensors)
            for read in find_reads(variable) if bounds else ():
                if (tensor := tensors.get(read.operand)) and not tensor.is_constant:
                    yield from (
                        Threshold(tensor, bound, branch.op in COMPARISONS) for bound in sorted(bounds)
                    )


def find_thresholds(graph: Graph) -> tuple[list[Threshold], bool]:
    """The thresholds, each traced to its source, and whether ties between values can change a result."""
    get_branches, thresholds, has_ties = cache(_find_branches), list[Threshold](), False
    for node in graph.nodes:
        if node.definition is None or not (branches := get_branches(node.definition.stages)):
            continue
        has_ties |= any(branch.op in COMPARISONS + _ROUNDING for branch in branches)
        for tensor, bound, is_comparison in _find_node_thresholds(node, branches):
            source, value = trace_to_source(graph, tensor, bound)
            # Signed inputs cover both signs, so only a comparison with exactly 0 needs dedicated inputs.
            is_covered = value == 0 and (source in graph.producers or not is_comparison)
            if abs(value) < _MAX_THRESHOLD and not is_covered:
                thresholds.append(Threshold(source, value, is_comparison))
    return list(dict.fromkeys(thresholds)), has_ties


class Coverage:
    """The range that each thresholded tensor has taken. `record_range` is a hook for the reference backend."""

    def __init__(self, thresholds: Sequence[Threshold]) -> None:
        self._thresholds = thresholds
        self._ranges = {threshold.tensor.name: (np.inf, -np.inf) for threshold in thresholds}
        self._initial_peaks: dict[str, float] = {}

    def record_range(self, _: Node, name: str, value: Any) -> Any:
        if name in self._ranges:
            array = value.values if isinstance(value, SampledTensor) else value
            if (finite := array[np.isfinite(array)]).size:
                low, high = float(finite.min()), float(finite.max())
                self._ranges[name] = min(low, self._ranges[name][0]), max(high, self._ranges[name][1])
                self._initial_peaks.setdefault(name, max(-low, high))
        return value

    def estimate_gains(self) -> set[float]:
        """For each threshold not crossed yet, the power of 4 by which to multiply the inputs."""
        gains = set()
        for tensor, value, _ in self._thresholds:
            low, high = self._ranges[tensor.name]
            if not low < value < high:
                ratio = abs(value) / (self._initial_peaks.get(tensor.name) or 1)
                gains.add(4.0 ** round(np.log2(ratio) / 2 + (1 if ratio > 1 / 4 else 0)))
        return gains
