"""Layout inference: propagates permutations through a graph, so that transposes cancel or move to the smallest
tensors.

`problem` abstracts away every Transpose, `assignment` chooses each node's axis order, and `propagation` rewrites
one node per step, so that the history shows how the transposes move."""

import gc
from functools import partial

from workbench.graph.history import Result
from workbench.graph.ir import Graph, require_graph
from workbench.graph.ops.layouts import LAYOUTS
from workbench.rewrite.engine import rewrite
from workbench.rewrite.layout.explain import explain_transpose, transposed_bytes
from workbench.rewrite.layout.propagation import propagate_layouts
from workbench.support.errors import WorkbenchError

__all__ = ["explain_transpose", "infer_layout", "propagate_layouts", "transposed_bytes"]


def infer_layout(graph: Graph, prefer: str = "NCHW") -> Result:
    """Run every convolution and pool in the layout `prefer`, with the fewest bytes moved by transposes.

    >>> result = infer_layout(graph, prefer="NHWC")
    >>> result.tensors["conv"]      # the tensor that replaces "conv", and its permutation

    Inputs and outputs keep their names, order and layout.
    """
    if not isinstance(prefer, str) or prefer.upper() not in LAYOUTS:
        raise WorkbenchError(f"prefer must be {' or '.join(map(repr, LAYOUTS))}, got {prefer!r}.")
    # The history keeps every allocated object alive, so garbage collection frees nothing and doubles the time.
    was_gc_enabled = gc.isenabled()
    gc.disable()
    try:
        return rewrite(
            require_graph(graph, "infer_layout"), partial(propagate_layouts, prefer=prefer.upper())
        )
    finally:
        if was_gc_enabled:
            gc.enable()
