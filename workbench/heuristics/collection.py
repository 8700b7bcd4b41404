"""The trees of one `.mlgo` file, looked up by heuristic type, target and data type.

Two trees configure a kernel: the gemm-type tree selects the packing, and that type's tree selects the tile."""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench.heuristics.leaves import (
    GEMM_TYPE,
    Config,
    GemmType,
    validate_choice,
    validate_config,
    validate_integer,
)
from workbench.heuristics.mlgo import parser
from workbench.heuristics.mlgo.lexer import Departure
from workbench.heuristics.mlgo.writer import format_lines
from workbench.heuristics.text import MAX_BYTES, TOO_LARGE, FilePath, decode_text, open_text
from workbench.heuristics.tree import Decision, Key, Tree
from workbench.support.errors import WorkbenchError
from workbench.support.files import write_atomically
from workbench.support.rendering import render_subject


class Choice(NamedTuple):
    """A kernel's configuration, with the decisions of the gemm-type tree and of that type's configuration tree."""

    config: Config
    packing: Decision
    tile: Decision


@dataclass(frozen=True, repr=False)
class Heuristics:
    """The trees of one file. `departures` lists what Arm's loader would reject in the text that was read.

    >>> tree = Tree(Key("gemm-config-native", "g76", "f32"), {0: (4, 8, 2)})
    >>> Heuristics((tree,)).query("gemm-config-native", target="g76", dtype="f32", m=64, n=64, k=32)
    NativeConfig(m0=4, n0=8, k0=2)
    """

    trees: tuple[Tree, ...] = ()
    ip_type: str = "gpu"
    version: tuple[int, ...] = (1, 2, 1)
    departures: tuple[Departure, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "trees", tuple(self.trees))
        object.__setattr__(
            self, "version", tuple(validate_integer("A version", component) for component in self.version)
        )
        validate_choice("an ip-type", self.ip_type, parser.IP_TYPES)
        if len(self.version) != 3:
            raise WorkbenchError(f"version must have three numbers, such as (1, 2, 1), got {self.version}.")
        if len(self.trees) > parser.MAX_TREES:
            raise WorkbenchError(parser.TOO_MANY_TREES)
        names = Counter(
            [*(f"the id {tree.id}" for tree in self.trees), *(f"the key {key}" for key in self.keys)]
        )
        for name, use_count in names.items():
            if use_count > 1:
                raise WorkbenchError(
                    f"{use_count} trees have {name}. Add trees with with_tree, which avoids that."
                )

    def __repr__(self) -> str:
        rows = [f"Heuristics for a {self.ip_type}, trees: {len(self.trees)}", *map(repr, self.trees)]
        if self.departures:
            rows.append(f"Arm's loader would reject the text as read; first at {self.departures[0]}")
        return "\n  ".join(rows)

    def _repr_svg_(self) -> str:
        return render_subject(self)

    @classmethod
    def parse(cls, text: str | bytes) -> "Heuristics":
        """Parse the contents of a file, as a string or as UTF-8 bytes. Any error rejects the entire file."""
        if not isinstance(text, (str, bytes, bytearray, memoryview)):
            raise WorkbenchError(
                f"text must be a string or bytes, got {type(text).__name__}. Use load for a path."
            )
        if len(text) > MAX_BYTES:
            raise WorkbenchError(TOO_LARGE)
        return cls(*parser.parse_mlgo(text if isinstance(text, str) else decode_text(bytes(text))))

    @classmethod
    def load(cls, path: FilePath) -> "Heuristics":
        with open_text(path) as text:
            return cls.parse(text)

    def dumps(self) -> str:
        """Serialize the trees as text that Arm's loader accepts."""
        return "\n".join(format_lines(self.trees, self.ip_type, self.version)) + "\n"

    def save(self, path: FilePath) -> None:
        with write_atomically(path) as file:
            file.write(self.dumps().encode())

    @property
    def keys(self) -> tuple[Key, ...]:
        return tuple(tree.key for tree in self.trees)

    def find(self, kind: str, target: str, dtype: str) -> Tree | None:
        """Return the tree for a key, or None. Matching ignores case, but prefers an exact match."""
        requested_key = Key(kind, target, dtype)
        matches = [tree for tree in self.trees if str(tree.key).lower() == str(requested_key).lower()]
        return min(matches, key=lambda tree: tree.key != requested_key, default=None)

    def tree(self, kind: str, target: str, dtype: str) -> Tree:
        """Return the tree for a key, or raise an error that lists the available keys."""
        if (tree := self.find(kind, target, dtype)) is None:
            available = "; ".join(map(str, self.keys)) or "no trees"
            raise WorkbenchError(f"There is no tree of {Key(kind, target, dtype)}. The file has {available}.")
        return tree

    def decide(self, kind: str, *, target: str, dtype: str, m: int, n: int, k: int, b: int = 1) -> Decision:
        """Query the tree of `kind` for one shape, and return the value with its leaf id and path."""
        return self.tree(kind, target, dtype).decide(m, n, k, b)

    def query(self, kind: str, *, target: str, dtype: str, m: int, n: int, k: int, b: int = 1) -> Any:
        """Query the tree of `kind` for one shape, and return a `GemmType` or a configuration."""
        return self.tree(kind, target, dtype).decide(m, n, k, b).value

    def query_many(
        self,
        kind: str,
        *,
        target: str,
        dtype: str,
        m: ArrayLike,
        n: ArrayLike,
        k: ArrayLike,
        b: ArrayLike = 1,
    ) -> NDArray[np.object_]:
        """Like `query`, for arrays of sizes that broadcast together."""
        tree = self.tree(kind, target, dtype)
        return tree.get_leaf_values(tree.leaf_ids(m, n, k, b))

    def choose(self, *, target: str, dtype: str, m: int, n: int, k: int, b: int = 1) -> Choice:
        """Query the gemm-type tree, then the configuration tree of the type that it selects."""
        packing = self.tree(GEMM_TYPE, target, dtype).decide(m, n, k, b)
        kind = GemmType(str(packing.value)).config_kind
        tile = self.tree(kind, target, dtype).decide(m, n, k, b)
        return Choice(validate_config(kind, tile.value), packing, tile)

    def with_tree(self, tree: Tree) -> "Heuristics":
        """Return a copy in which `tree` replaces the tree with the same key, or is added with an unused id."""
        trees = {old.key: old for old in self.trees}
        used_ids = {old.id for old in self.trees if old.key != tree.key}
        if tree.id in used_ids:
            tree = replace(tree, id=next(tree_id for tree_id in count() if tree_id not in used_ids))
        trees[tree.key] = tree
        return replace(self, trees=tuple(trees.values()), departures=())

    def with_threshold(self, key: tuple[str, str, str], node: int, threshold: float) -> "Heuristics":
        return self.with_tree(self.tree(*key).with_threshold(node, threshold))

    def with_leaf(self, key: tuple[str, str, str], node: int, value: object) -> "Heuristics":
        return self.with_tree(self.tree(*key).with_leaf(node, value))
