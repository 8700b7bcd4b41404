"""Serialize trees as `.mlgo` text, in the strict syntax that Arm's loader accepts.

Trees are validated on construction, so serialization cannot fail."""

from collections.abc import Iterator, Sequence

from workbench.heuristics.features import format_float32
from workbench.heuristics.leaves import value_text
from workbench.heuristics.tree import Branch, Tree


def format_lines(trees: Sequence[Tree], ip_type: str, version: Sequence[int]) -> Iterator[str]:
    yield "<header>"
    yield f"gemm-version, [{','.join(map(str, version))}]"
    yield f"ip-type, {ip_type}"
    yield "</header>"
    yield "<heuristics-table>"
    for tree in trees:
        kind, target, dtype = tree.key
        entry = f"{tree.id}, {target}, {tree.cores}, {dtype}, {tree.metric}, {tree.behaviour}, {kind}"
        yield f"{entry}, [{','.join(tree.variables)}]"
    yield "</heuristics-table>"
    for tree in trees:
        yield f"<heuristic, {tree.id}>"
        for node_id, node in tree.nodes.items():
            if isinstance(node, Branch):
                comparison = f"var, {node.feature}, {node.operator}, num, {format_float32(node.threshold)}"
                yield f"b, {node_id}, {comparison}, {node.if_true}, {node.if_false}"
            else:
                yield f"l, {node_id}, {tree.key.kind}, {value_text(node)}"
        yield "</heuristic>"
