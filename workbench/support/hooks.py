"""The registry through which a lower layer calls a function that a higher layer implements.

`workbench/__init__.py` fills it with import paths, so an implementation is imported only when it is first needed."""

from pkgutil import resolve_name
from typing import Any

HOOKS: dict[str, str] = {}  # the "module:attribute" path of each hook's implementation


def resolve_hook(name: str) -> Any:
    """Import and return the implementation of the hook `name`."""
    return resolve_name(HOOKS[name])
