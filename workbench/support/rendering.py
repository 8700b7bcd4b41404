"""The registry through which `_repr_*_` methods reach their pictures, since no lower layer may import `draw`."""

from functools import singledispatch
from importlib import import_module

# Modules that register renderers. They are imported when an object is first displayed.
RENDERER_MODULES: list[str] = []


@singledispatch
def renderer(subject: object) -> str:
    """The function that renders `subject`. Add a type with `@renderer.register`."""
    raise TypeError(f"No renderer is registered for {type(subject).__name__}.")


def render_subject(subject: object) -> str:
    """Return the SVG or HTML that displays `subject` in a notebook."""
    for module in RENDERER_MODULES:
        import_module(module)
    return renderer(subject)
