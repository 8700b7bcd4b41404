"""The HTML beside a decision tree: the kernel that a file selects for a shape, and the problems in the file."""

from collections.abc import Sequence

from workbench.draw.core import palette
from workbench.draw.core.markup import (
    Markup,
    join_markup,
    make_key,
    render_chip,
    render_muted,
    render_note,
    render_number,
    render_row,
    render_table,
    render_title,
    tag,
)
from workbench.draw.heuristics.tree_rendering import format_leaf_value, format_tree_title
from workbench.heuristics import Departure, Finding, GemmType, Heuristics, Key, Shape, Tree
from workbench.heuristics.leaves import GEMM_TYPE
from workbench.support.errors import WorkbenchError
from workbench.support.formatting import format_count

_MAX_ROWS = 200  # for findings, and likewise for departures


def _make_tree_key(heuristics: Heuristics, tree: Tree, node: int) -> str:
    return make_key("tree", f"{heuristics.keys.index(tree.key)}.{node}")


def render_kernel_choice(heuristics: Heuristics, visible_key: Key, shape: Shape) -> Markup:
    """Render the gemm-type tree's leaf for `shape`, then the configuration tree's. Each has the key
    `tree:index.leaf`."""
    fragments: list[object] = []
    kind = GEMM_TYPE if heuristics.find(GEMM_TYPE, *visible_key[1:]) else visible_key.kind
    while tree := heuristics.find(kind, *visible_key[1:]):
        try:
            decision = tree.decide(*shape)
        except WorkbenchError as error:
            return join_markup(
                [*fragments, render_chip("the query fails", palette.RED), render_muted(error)], " "
            )
        name = f"{'type' if kind == GEMM_TYPE else 'tile'} leaf {decision.leaf}"
        leaf_link = tag(
            "span", name, title=f"Show {kind}", data_key=_make_tree_key(heuristics, tree, decision.leaf)
        )
        fragments += tag("b", format_leaf_value(decision.value)), render_muted("from ", leaf_link)
        if not isinstance(decision.value, GemmType):
            break
        kind = decision.value.config_kind
        fragments.append("→")
    else:
        fragments.append(render_muted(f"no {kind} tree"))
    if visible_key.kind not in (GEMM_TYPE, kind):
        fragments.append(render_chip("the tree below is not evaluated for this shape", palette.ORANGE))
    return join_markup(["Kernel:", *fragments], " ")


def render_file_status(departures: Sequence[Departure], findings: Sequence[Finding] | None) -> Markup:
    loader_status = (
        render_chip(f"! Arm's loader would reject {format_count(len(departures), 'spelling')}", palette.RED)
        if departures
        else render_chip("✓ Arm's loader would accept it", palette.GREEN)
    )
    if findings is None:
        tree_status = render_chip("trees not analysed yet", palette.GRAY)
    elif findings:
        tree_status = render_chip(f"! {format_count(len(findings), 'finding')} in the trees", palette.RED)
    else:
        tree_status = render_chip("✓ no findings in the trees", palette.GREEN)
    return render_title("Is the file sound?", loader_status, tree_status)


def render_problems(
    heuristics: Heuristics, departures: Sequence[Departure], findings: Sequence[Finding]
) -> Markup:
    """Render a row for each finding and departure. A finding's row has the key `tree:index.node`."""
    rows = []
    for finding in findings[:_MAX_ROWS]:
        tree = heuristics.tree(*finding.key)
        cells = [render_number(finding.line or ""), finding.message, render_muted(format_tree_title(tree))]
        rows.append(render_row(cells, data_key=_make_tree_key(heuristics, tree, finding.node)))
    fix_note = render_muted("the text as read; a download fixes it")
    rows += [
        render_row([render_number(departure.line), departure.message, fix_note])
        for departure in departures[:_MAX_ROWS]
    ]
    omitted_count = len(findings) + len(departures) - len(rows)
    omitted_note = (
        render_note(f"and {omitted_count:,} more, in view.findings and view.departures")
        if omitted_count
        else None
    )
    return join_markup([render_table([render_number("line"), "problem", "in"], rows), omitted_note])
