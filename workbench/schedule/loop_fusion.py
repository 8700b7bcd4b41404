"""Sequences of `reorder` and `fuse` that both automatic schedulers apply."""

from collections.abc import Collection, Sequence
from itertools import permutations

from workbench.loop_ir.nest import LoopNest


def reorder_loops(nest: LoopNest, order: Sequence[str]) -> LoopNest:
    """Return `nest` with the loops of `order` in that order. The trace names only the span that changes."""
    current = [name for name in nest.loop_names if name in order]
    changed = [index for index, name in enumerate(order) if name != current[index]]
    return nest.reorder(*order[changed[0] : changed[-1] + 1]) if changed else nest


def fuse_loops(nest: LoopNest, names: Sequence[str]) -> tuple[LoopNest, str]:
    """Return `nest` with the loops `names` brought together and fused, slowest first, and the fused loop's name."""
    position = min(map(nest.find_loop, names))
    others = [name for name in nest.loop_names if name not in names]
    nest = reorder_loops(nest, [*others[:position], *names, *others[position:]])
    for inner in names[1:]:
        nest = nest.fuse(nest.loops[position].name, inner)
    return nest, nest.loops[position].name


def fuse_contiguous_loops(nest: LoopNest, candidates: Collection[str]) -> LoopNest:
    """Fuse each pair of the loops `candidates` that every index walks as if it were one loop."""
    while True:
        indices = nest.computation.indices
        loops = [loop for loop in nest.loops if loop.name in candidates]
        strides = {loop: [index.get_stride(loop.iterator) for index in indices] for loop in loops}
        pairs = (
            (outer.name, inner.name)
            for inner, outer in permutations(loops, 2)
            if outer.is_reduction == inner.is_reduction
            and None not in strides[inner]
            and strides[outer] == [(stride or 0) * inner.iterator.extent for stride in strides[inner]]
        )
        if (pair := next(pairs, None)) is None:
            return nest
        nest, fused = fuse_loops(nest, pair)
        candidates = {*candidates, fused}
