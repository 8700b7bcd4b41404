"""Checks the dynamic range of a contraction's constant weights across its window.

A Winograd transform gives every output a rounding error proportional to the filter's largest tap, even an output
for which that tap reads a zero or padding."""

import numpy as np

from workbench.expr.evaluate import evaluate
from workbench.expr.index import count_points
from workbench.expr.scalar import apply, reduce
from workbench.expr.stage import Definition, make_stage
from workbench.graph.ir import Node
from workbench.rewrite.derivation.iterators import find_windows
from workbench.rewrite.derivation.nodes import get_constant_operands
from workbench.rewrite.derivation.paths import DerivationPath, eliminate_divisions
from workbench.rewrite.derivation.state import DerivationState

# Largest ratio of a filter's largest tap to the lower quartile of its nonzero taps, each at its largest channel.
MAX_TAP_RANGE = 256.0
# Training leaves unused filters with arbitrary tiny taps. Those below this fraction of the median do not count.
_NEGLIGIBLE_FRACTION = 1e-6


def is_within_tap_range(node: Node) -> bool:
    """Return whether every filter of `node` is within `MAX_TAP_RANGE`."""
    assert node.definition is not None
    state = eliminate_divisions(
        DerivationPath(DerivationState.from_definition(node.definition, get_constant_operands(node)))
    ).state
    core = state.core
    if core is None or not (taps := [window.tap for window in find_windows(core)]):
        return True
    inputs = tuple(x for x in node.definition.inputs if x in state.constants)
    values = [t.value for x, t in zip(node.definition.inputs, node.inputs) if t and x in state.constants]
    constant_stages = tuple(stage for stage in state.stages if stage.output in state.foldable_operands)
    for weights in (factor for factor in core.factors if factor.operand in state.foldable_operands):
        filters = [i for i in core.iterators if i in weights.iterators]
        channels = [k for k in core.over if k in weights.iterators and k not in taps]
        axes = [*filters, *(tap for tap in taps if tap in weights.iterators)]
        if not weights.operand.size or weights.operand.dtype.kind != "f":
            continue
        stage = make_stage(
            state.generate_name("peak"), axes, reduce("max", channels, apply("abs", weights.value))
        )
        (peaks,) = evaluate(
            Definition(inputs, (*constant_stages, stage), (stage.output,), state.tables), values
        )
        peaks = np.sort(peaks.reshape(count_points(filters), -1))
        zero_counts = np.minimum(np.count_nonzero(peaks == 0, axis=1), peaks.shape[1] - 1)
        quartiles = zero_counts + (peaks.shape[1] - 1 - zero_counts) // 4
        high, low = peaks[:, -1], peaks[np.arange(len(peaks)), quartiles]
        if np.any(high / MAX_TAP_RANGE > np.maximum(low, _NEGLIGIBLE_FRACTION * np.median(high))):
            return False
    return True
