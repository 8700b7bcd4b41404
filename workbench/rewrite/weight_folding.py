"""Constant-folds the nodes of a candidate that read only weights. Large results are computed on first access,
because most candidates never run and each has a different weight layout."""

from collections.abc import Iterator

from workbench.graph.ir import Node, Step
from workbench.graph.lazy_constants import make_deferred_constant
from workbench.onnx_io.constant_folding import is_foldable
from workbench.rewrite.cleanup import duplicates_weights, fold_constant
from workbench.rewrite.engine import Change, Workspace

_DEFERRED_BYTE_RANGE = range(1 << 20, 1 << 30)  # sizes of the results that are computed lazily


def fold_weights(node: Node, graph: Workspace) -> Iterator[Step]:
    """Yield the step that folds `node`, if it reads only constants and duplicates no shared weight."""
    if not is_foldable(node) or duplicates_weights(node, graph):
        return
    if len(node.outputs) == 1 and node.outputs[0].nbytes in _DEFERRED_BYTE_RANGE:
        reason = f"This {node.op} reads only constants, so it is computed once."
        change: Change | None = Change(
            reason, [node], replaced={node.outputs[0]: make_deferred_constant(node)}
        )
    else:
        change = fold_constant(node, graph)
    if change:
        yield graph.apply(fold_constant.__name__, change)
