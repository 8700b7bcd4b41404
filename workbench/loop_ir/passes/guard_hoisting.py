"""Turns the guards of statements into branches around as many statements and loops as share them.

A barrier or a shuffle has no guard of its own, so no branch in which threads diverge encloses one."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from workbench.expr.index import Guard
from workbench.loop_ir.nodes import Allocate, For, Guards, If, LoopNode, StoreValue, Update

_GuardedNode = tuple[Guards, LoopNode]


def hoist_guards(nodes: Iterable[LoopNode]) -> list[LoopNode]:
    return _make_branches(_lift_guards(nodes))


def _lift_guards(nodes: Iterable[LoopNode]) -> list[_GuardedNode]:
    """Return each node with the guards that all of its statements have, which are removed from them."""
    lifted: list[_GuardedNode] = []
    for node in nodes:
        match node:
            case StoreValue(target, value, guards, mask):
                lifted.append((guards + mask, StoreValue(target, value)))
            case Update():
                lifted.append((node.guards, replace(node, guards=())))
            case If(guards, body):
                lifted += [(guards + inner_guards, inner) for inner_guards, inner in _lift_guards(body)]
            case For() | Allocate():
                children = _lift_guards(node.body)
                iterator = node.loop.iterator if isinstance(node, For) else None
                common = tuple(
                    guard
                    for guard in (children[0][0] if children else ())
                    if iterator not in guard.index.iterators
                    and _count_sharers(children, 0, guard) == len(children)
                )
                lifted.append((common, replace(node, body=_make_branches(_remove_guards(children, common)))))
            case _:
                lifted.append(((), node))
    return lifted


def _count_sharers(nodes: Sequence[_GuardedNode], start: int, guard: Guard) -> int:
    """Return how many consecutive nodes from `start` on have `guard`."""
    return next((i for i in range(start, len(nodes)) if guard not in nodes[i][0]), len(nodes)) - start


def _remove_guards(nodes: Iterable[_GuardedNode], removed: Guards) -> list[_GuardedNode]:
    return [(tuple(guard for guard in guards if guard not in removed), node) for guards, node in nodes]


def _make_branches(nodes: Sequence[_GuardedNode]) -> list[LoopNode]:
    result, start = list[LoopNode](), 0
    while start < len(nodes):
        guards, node = nodes[start]
        counts = {guard: _count_sharers(nodes, start, guard) for guard in guards}
        count = max(counts.values(), default=1)
        shared = tuple(guard for guard in counts if counts[guard] == count)
        run = nodes[start : start + count]
        result.append(If(shared, _make_branches(_remove_guards(run, shared))) if shared else node)
        start += count
    return result
