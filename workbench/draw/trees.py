"""Pictures and DOT text of decision trees. The "yes" child is on the left, and a query's path is highlighted."""

from workbench.draw.core.diagram import Arrow, Diagram
from workbench.draw.core.picture import Picture, add_title, draw_label, stack_vertically, wrap_pictures
from workbench.draw.heuristics.tree_index import MAX_UNFOLDED_LEAVES, TreeIndex
from workbench.draw.heuristics.tree_rendering import TreeOverlay, build_node_box, draw_tree, format_tree_title
from workbench.heuristics import KINDS, Branch, GemmType, Heuristics, Shape, Tree
from workbench.heuristics.features import validate_shapes
from workbench.support.formatting import format_count

__all__ = [
    "format_gemm_shape",
    "format_tree_size",
    "format_tree_title",
    "heuristics_picture",
    "sort_trees",
    "tree_dot",
    "tree_picture",
]

_MAX_TREES = 8


def format_gemm_shape(shape: Shape) -> str:
    return ", ".join(f"{name} = {size:,}" for name, size in zip(Shape._fields, shape))


def format_tree_size(tree_index: TreeIndex) -> str:
    leaf_count = len(tree_index.leaves)
    return "1 leaf" if leaf_count == 1 else f"{leaf_count:,} leaves, depth {tree_index.depth:,}"


def tree_picture(
    tree: Tree, shape: tuple[int, ...] | None = None, whole: int = MAX_UNFOLDED_LEAVES
) -> Picture:
    """Draw `tree`, folded if it has more than `whole` leaves.

    The path of `shape`, which is (m, n, k) or (m, n, k, b), is highlighted."""
    tree_index, notes, decision = TreeIndex(tree), [], None
    if shape is not None:
        sizes = Shape(*validate_shapes([shape])[0].tolist())
        decision = tree.decide(*sizes)
        notes.append(f"{format_gemm_shape(sizes)} reaches leaf {decision.leaf}")
    fold_state = tree_index.compute_fold_state(decision.leaf if decision else 0, max_unfolded_leaves=whole)
    tile_note = (
        ""
        if isinstance(tree_index.get_leaf_value(tree_index.leaves[0]), GemmType)
        else "; a tile is m0×n0×k0"
    )
    drawing = draw_tree(tree_index, fold_state, TreeOverlay(decision))
    return add_title(drawing, format_tree_title(tree), format_tree_size(tree_index) + tile_note, *notes)


def sort_trees(heuristics: Heuristics) -> list[Tree]:
    """Group the trees by target and data type, with gemm-type first, which is the order in which they are queried."""
    groups = [tree.key[1:] for tree in heuristics.trees]
    return sorted(heuristics.trees, key=lambda tree: (groups.index(tree.key[1:]), KINDS.index(tree.key.kind)))


def heuristics_picture(heuristics: Heuristics) -> Picture:
    """Draw the first `_MAX_TREES` trees of `heuristics`."""
    trees = sort_trees(heuristics)
    pictures = [
        draw_label(
            f"MLGO heuristics for a {heuristics.ip_type}: {format_count(len(trees), 'tree')}", 16, bold=True
        )
    ]
    if heuristics.departures:
        first_departure = heuristics.departures[0]
        pictures.append(
            draw_label(
                f"Arm's loader would reject the text as read; first at {first_departure}"[:130], muted=True
            )
        )
    max_unfolded_leaves = MAX_UNFOLDED_LEAVES if len(trees) <= 2 else MAX_UNFOLDED_LEAVES // 2
    pictures.append(
        wrap_pictures(
            [tree_picture(tree, whole=max_unfolded_leaves) for tree in trees[:_MAX_TREES]], 1000, gap=40
        )
    )
    if len(trees) > _MAX_TREES:
        pictures.append(draw_label(f"and {format_count(len(trees) - _MAX_TREES, 'more tree')}", muted=True))
    return stack_vertically(pictures, 12)


def tree_dot(tree: Tree) -> str:
    """Return all of `tree` as DOT text."""
    tree_index = TreeIndex(tree)
    boxes = {node_id: build_node_box(tree_index, node_id) for node_id in tree_index.depths}
    arrows = [
        Arrow(box, boxes[child], label)
        for node_id, box in boxes.items()
        if isinstance(node := tree.nodes[node_id], Branch)
        for child, label in ((node.if_true, "yes"), (node.if_false, "no"))
    ]
    return Diagram(list(boxes.values()), arrows).dot
