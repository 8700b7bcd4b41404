"""Lowering passes. They turn a nest's tree into straight-line vector statements inside plain loops."""

from workbench.loop_ir.nodes import LoopNode
from workbench.loop_ir.passes.expansion import expand_static_loops
from workbench.loop_ir.passes.padding import skip_padding
from workbench.loop_ir.passes.tiles import optimize_tiles
from workbench.loop_ir.passes.unrolling import unroll_serial_loops
from workbench.loop_ir.state import NestState
from workbench.loop_ir.verifier import verify_tree


def lower_to_vectors(nest: NestState, lane_count: int) -> list[LoopNode]:
    """Return the tree of `nest` for SIMD registers of `lane_count` lanes. Its parallel iterators are left free."""
    nodes = expand_static_loops(verify_tree(nest), lane_count, nest.intrinsic)
    return optimize_tiles(unroll_serial_loops(skip_padding(nodes)), lane_count)
