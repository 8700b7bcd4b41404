"""The undo history of a `.mlgo` file. `Heuristics` is immutable, so each edit is stored as a complete version."""

from dataclasses import dataclass, field, replace

from workbench.heuristics import Finding, Heuristics, Key, Tree, findings
from workbench.support.errors import WorkbenchError

_MAX_UNDO_STEPS = 100


@dataclass(frozen=True)
class FileVersion:
    """One version of a file.

    `loaded` is the file before any edit. `description` and `changed_node` identify the edit that produced this
    version, and `edited_nodes` holds every node that differs from `loaded`.
    """

    heuristics: Heuristics
    loaded: Heuristics
    name: str
    description: str = ""
    changed_node: tuple[Key, int] | None = None
    edited_nodes: frozenset[tuple[Key, int]] = frozenset()
    findings_by_tree: dict[Key, list[Finding]] = field(default_factory=dict)

    def replace_tree(self, tree: Tree, node: int, description: str) -> "FileVersion":
        """Return the next version, in which `tree` differs at `node`. Other trees keep their cached findings."""
        location = tree.key, node
        matches_loaded = tree.nodes[node] == self.loaded.tree(*tree.key).nodes[node]
        return replace(
            self,
            heuristics=self.heuristics.with_tree(tree),
            description=description,
            changed_node=location,
            edited_nodes=self.edited_nodes - {location} if matches_loaded else self.edited_nodes | {location},
            findings_by_tree={
                key: cached for key, cached in self.findings_by_tree.items() if key != tree.key
            },
        )

    @property
    def unanalyzed_trees(self) -> list[Tree]:
        return [tree for tree in self.heuristics.trees if tree.key not in self.findings_by_tree]

    @property
    def findings(self) -> list[Finding] | None:
        if self.unanalyzed_trees:
            return None
        return [finding for key in self.heuristics.keys for finding in self.findings_by_tree[key]]

    def analyze_trees(self) -> None:
        for tree in self.unanalyzed_trees:
            self.findings_by_tree[tree.key] = findings(replace(self.heuristics, trees=(tree,)))


class EditHistory:
    def __init__(self, initial_version: FileVersion) -> None:
        self.undo_stack, self.redo_stack = [initial_version], list[FileVersion]()

    @property
    def current(self) -> FileVersion:
        return self.undo_stack[-1]

    def add_version(self, version: FileVersion) -> None:
        self.undo_stack, self.redo_stack = [*self.undo_stack[-_MAX_UNDO_STEPS:], version], []

    def undo_edit(self) -> FileVersion:
        """Restore the previous version, and return the version that was undone."""
        if len(self.undo_stack) == 1:
            raise WorkbenchError("There is nothing to undo. Edit a threshold or a leaf first.")
        self.redo_stack.append(self.undo_stack.pop())
        return self.redo_stack[-1]

    def redo_edit(self) -> FileVersion:
        if not self.redo_stack:
            raise WorkbenchError("There is nothing to redo. Undo an edit first.")
        self.undo_stack.append(self.redo_stack.pop())
        return self.current
