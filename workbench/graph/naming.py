"""Generates unique names for tensors and nodes."""

from collections.abc import Iterable


class NameGenerator:
    """Generates names that are not in `used_names`, and adds each to that set."""

    def __init__(self, used_names: Iterable[str] = ()) -> None:
        self.used_names = set(used_names)
        self._last_suffixes: dict[str, int] = {}

    def generate_name(self, stem: str) -> str:
        """Return `stem` if it is unused, and otherwise the next unused of `stem_1`, `stem_2` and so on."""
        name = stem
        while name in self.used_names:
            self._last_suffixes[stem] = self._last_suffixes.get(stem, 0) + 1
            name = f"{stem}_{self._last_suffixes[stem]}"
        self.used_names.add(name)
        return name
