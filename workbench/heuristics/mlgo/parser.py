"""Parse a `.mlgo` file: a header, a table with one entry for each tree, then the trees.

The first error stops parsing and names its line. `Tree` validates the structure of each tree."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from workbench.heuristics.features import FEATURES
from workbench.heuristics.leaves import CONFIGS, FLAGS, GEMM_TYPE, KINDS, GemmType, Value
from workbench.heuristics.mlgo.lexer import END, Departure, Lexer
from workbench.heuristics.tree import (
    BEHAVIORS,
    DTYPES,
    MAX_NODES,
    METRICS,
    OPERATORS,
    TOO_MANY_NODES,
    Branch,
    Key,
    Node,
    NodeError,
    Tree,
)
from workbench.support.errors import WorkbenchError

MAX_TREES = 100
TOO_MANY_TREES = f"A file may have {MAX_TREES} trees. Split it by target."
IP_TYPES = ("gpu", "cpu")
_GEMM_TYPES = [gemm_type.value for gemm_type in GemmType]
_ENTRY_SYNTAX = "id, target, cores, data type, metric, behaviour, heuristic type, [variables]"
_NODE_SYNTAX = {
    "b": "b, id, var, feature, operator, num, threshold, id if true, id if false",
    "l": "l, id, heuristic type, value",
}


class ParsedFile(NamedTuple):
    trees: tuple[Tree, ...]
    ip_type: str
    version: tuple[int, ...]
    departures: tuple[Departure, ...]


class _TableEntry(NamedTuple):
    """A row of the table. `stub` is a tree with its fields and a placeholder leaf."""

    line: int
    stub: Tree


def parse_mlgo(text: str) -> ParsedFile:
    lexer = Lexer(text)
    lexer.read_keyword(["<header>"])
    lexer.read_keyword(["gemm-version"])
    with lexer.parse_record("gemm-version, [major, minor, patch]"):
        version = _parse_integer_list(lexer, "The version", ("major", "minor", "patch"))
    lexer.read_keyword(["ip-type"])
    with lexer.parse_record("ip-type, gpu or cpu"):
        ip_type = lexer.read_keyword(IP_TYPES, "an ip-type")
    lexer.read_keyword(["</header>"])
    table = _parse_table(lexer)
    trees = _parse_trees(lexer, table)
    return ParsedFile(trees, ip_type, tuple(version), tuple(lexer.departures))


def _parse_integer_list(lexer: Lexer, description: str, names: tuple[str, ...]) -> list[int]:
    lexer.read_keyword(["["])
    numbers: list[int] = []
    for name in names:
        if lexer.peek_token() == "]":
            break
        numbers.append(lexer.read_flag(name) if name in FLAGS else lexer.read_integer(name))
    if (token := lexer.read_token()) != "]" or len(numbers) < len(names):
        expected = "']'" if len(numbers) == len(names) else names[len(numbers)]
        raise lexer.make_token_error(
            token, expected, f"{description} has {len(names)} fields: [{', '.join(names)}]."
        )
    return numbers


def _parse_table(lexer: Lexer) -> dict[int, _TableEntry]:
    lexer.read_keyword(["<heuristics-table>"])
    table: dict[int, _TableEntry] = {}
    while lexer.peek_token()[:1].isdigit():
        with lexer.parse_record(_ENTRY_SYNTAX):
            line, stub = entry = _parse_entry(lexer)
        for earlier_line, earlier in table.values():
            if earlier.id == stub.id:
                raise lexer.make_error(
                    f"The id {stub.id} is already used on line {earlier_line}. Use another.", line
                )
            if earlier.key == stub.key:
                raise lexer.make_error(
                    f"{stub.key} is already listed on line {earlier_line}. Keep one.", line
                )
        if len(table) == MAX_TREES:
            raise lexer.make_error(TOO_MANY_TREES, line)
        table[stub.id] = entry
    lexer.read_keyword(["</heuristics-table>"])
    return table


def _parse_entry(lexer: Lexer) -> _TableEntry:
    tree_id = lexer.read_integer("a tree's id")
    line = lexer.line
    target = lexer.read_token()
    cores = lexer.read_integer("the core count")
    dtype = lexer.read_keyword(DTYPES, "a data type")
    metric = lexer.read_keyword(METRICS, "a metric")
    behavior = lexer.read_keyword(BEHAVIORS, "a behaviour")
    kind = lexer.read_keyword(KINDS, "a heuristic type")
    lexer.read_keyword(["["])
    variables = []
    while (token := lexer.read_token()) != "]":
        if token in (END, "[") or token[0] in "0123456789.":
            raise lexer.make_token_error(token, "a variable's name or ']'", f"Close the list of line {line}.")
        variables.append(token)
    nodes = {0: GemmType.RESHAPED if kind == GEMM_TYPE else CONFIGS[kind]()}
    try:
        stub = Tree(Key(kind, target, dtype), nodes, tree_id, cores, metric, behavior, tuple(variables))
    except WorkbenchError as error:
        raise lexer.make_error(str(error), line) from None
    return _TableEntry(line, stub)


def _parse_trees(lexer: Lexer, table: dict[int, _TableEntry]) -> tuple[Tree, ...]:
    trees: dict[int, Tree] = {}
    block_lines: dict[int, int] = {}
    while lexer.peek_token() != END:
        lexer.read_keyword(["<heuristic"])
        line = lexer.line
        with lexer.parse_record("<heuristic, id>"):
            tree_id = lexer.read_integer("a tree's id")
            lexer.read_keyword([">"])
        if tree_id not in table:
            unmatched = [
                f"{entry_id} (line {entry.line})"
                for entry_id, entry in table.items()
                if entry_id not in trees
            ]
            hint = f" Entries with no tree so far: {', '.join(unmatched)}." if unmatched else ""
            raise lexer.make_error(
                f"Tree {tree_id} has no entry in the table. Add one, or fix the id.{hint}", line
            )
        stub = table[tree_id].stub
        origin = f"line {line} opens the entry on line {table[tree_id].line}"
        nodes, lines = _parse_nodes(lexer, stub.key.kind, origin)
        if tree_id in trees:
            if nodes:
                raise lexer.make_error(
                    f"Tree {tree_id} is defined twice, first on line {block_lines[tree_id]}. Fix one id.",
                    line,
                )
            continue  # Arm accepts an empty second block.
        block_lines[tree_id] = line
        try:
            trees[tree_id] = replace(stub, nodes=nodes, lines=lines)
        except NodeError as error:
            hint = (
                "" if error.related is None else f" Node {error.related} is on line {lines[error.related]}."
            )
            raise lexer.make_error(
                f"{error}{hint}", line if error.node is None else lines[error.node]
            ) from None
    for tree_id, entry in table.items():
        if tree_id not in trees:
            raise lexer.make_error(
                f"This entry has no tree. Add <heuristic, {tree_id}> or remove it.", entry.line
            )
    return tuple(trees[tree_id] for tree_id in table)


def _parse_nodes(lexer: Lexer, kind: str, origin: str) -> tuple[dict[int, Node], dict[int, int]]:
    nodes: dict[int, Node] = {}
    lines: dict[int, int] = {}
    for line, node_id, node in _iterate_nodes(lexer, kind, origin):
        if node_id in nodes:
            raise lexer.make_error(
                f"The id {node_id} is already used by the node on line {lines[node_id]}. Use another.", line
            )
        if len(nodes) == MAX_NODES:
            raise lexer.make_error(TOO_MANY_NODES, line)
        nodes[node_id], lines[node_id] = node, line
    return nodes, lines


def _iterate_nodes(lexer: Lexer, kind: str, origin: str) -> Iterator[tuple[int, int, Node]]:
    """Yield (line, id, node) until the end of the current `<heuristic>` block."""
    node_pattern = _compile_node_pattern(kind)
    convert_leaf = cache(partial(_convert_leaf_text, kind))
    while True:
        if match := lexer.match_line(node_pattern):
            branch_id, feature, operator_name, threshold, if_true, if_false, leaf_id, value = match.groups()
            if branch_id:
                branch = Branch(feature, operator_name, float(threshold), int(if_true), int(if_false))
                yield lexer.line, int(branch_id), branch
            else:
                yield lexer.line, int(leaf_id), convert_leaf(value)
        elif (tag := lexer.read_keyword(("b", "l", "</heuristic>"))) == "</heuristic>":
            return
        else:
            with lexer.parse_record(_NODE_SYNTAX[tag]):
                line, node_id = lexer.line, lexer.read_integer("a node's id")
                node = _parse_branch(lexer) if tag == "b" else _parse_leaf(lexer, kind, origin)
            yield line, node_id, node


@cache
def _compile_node_pattern(kind: str) -> re.Pattern[str]:
    """Compile a pattern for a line with one well-formed node. Matching it is much faster than tokenizing."""
    comma, integer = " *, *", "[0-9]{1,9}"
    if kind == GEMM_TYPE:
        value = "|".join(_GEMM_TYPES)
    else:
        value = rf"\[ *{comma.join([integer] * len(CONFIGS[kind]._fields))} *\]"
    comparison = [
        "var",
        f"({'|'.join(FEATURES)})",
        f"({'|'.join(OPERATORS)})",
        "num",
        rf"({integer}\.[0-9]*)",
    ]
    branch = comma.join(["b", f"({integer})", *comparison, f"({integer})", f"({integer})"])
    leaf = comma.join(["l", f"({integer})", kind, f"({value})"])
    return re.compile(rf"[ \t]*(?:{branch}|{leaf}) *")


def _convert_leaf_text(kind: str, text: str) -> Value:
    return GemmType(text) if kind == GEMM_TYPE else CONFIGS[kind]._make(map(int, text[1:-1].split(",")))


def _parse_branch(lexer: Lexer) -> Branch:
    lexer.read_keyword(("var",))
    # Features are the one kind of word that Arm reads in any case.
    feature = lexer.read_keyword(FEATURES, "a feature", ignore_case=True)
    operator_name = lexer.read_keyword(OPERATORS, "an operator")
    lexer.read_keyword(("num",))
    threshold = lexer.read_threshold()
    branch = Branch(
        feature,
        operator_name,
        threshold,
        lexer.read_integer("a child's id"),
        lexer.read_integer("a child's id"),
    )
    if lexer.peek_on_line()[:1].isdigit():
        raise lexer.make_error(
            "The branch has an extra number. Write its threshold like 1024.5, with no comma."
        )
    return branch


def _parse_leaf(lexer: Lexer, kind: str, origin: str) -> Value:
    """A leaf of the heuristic type `kind`. `origin` names the lines that determine `kind`."""
    if (leaf_kind := lexer.read_keyword(KINDS, "a heuristic type")) != kind:
        raise lexer.make_error(f"This leaf is {leaf_kind}, but its tree is {kind} ({origin}). Fix either.")
    if kind == GEMM_TYPE:
        return GemmType(lexer.read_keyword(_GEMM_TYPES, "a GEMM type"))
    config = CONFIGS[kind]
    return config._make(_parse_integer_list(lexer, "This leaf", config._fields))
