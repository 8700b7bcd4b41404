"""Console and file output of the commands, and the checks that keep an output from overwriting an input."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from workbench.support.errors import WorkbenchError
from workbench.support.files import write_atomically


def print_line(text: object) -> None:
    """Print `text`, replacing characters that the console cannot encode, such as µ and →."""
    encoding = sys.stdout.encoding or "utf-8"
    print(str(text).encode(encoding, "replace").decode(encoding), flush=True)


def write_report(path: Path, html: str) -> None:
    with write_atomically(path) as file:
        file.write(html.encode())
    print_line(f"Wrote {path}")


def _is_same_file(first: Path, second: Path) -> bool:
    first, second = first.expanduser().resolve(), second.expanduser().resolve()
    return first == second or (first.exists() and second.exists() and first.samefile(second))


def check_output_path(flag: str, path: Path | None, protected_files: dict[Path, str]) -> None:
    """Reject the `path` passed to `flag` if it cannot be written, or if it is a key of `protected_files`."""
    if path is None:
        return
    for protected_path, description in protected_files.items():
        if _is_same_file(path, protected_path):
            raise WorkbenchError(f"{flag} {str(path)!r} would overwrite {description}. Choose another name.")
    resolved_path = path.expanduser().resolve()
    if resolved_path.exists() and not resolved_path.is_file():
        raise WorkbenchError(f"{flag} {str(path)!r} is a directory or a device. Name a file.")
    if not resolved_path.parent.is_dir():
        raise WorkbenchError(f"{flag} {str(path)!r} is in a directory that does not exist. Create it first.")


def _find_external_data_files(model: Path) -> Iterator[Path]:
    """Yield the files that hold the external weights of `model`."""
    import onnx
    from google.protobuf.message import DecodeError

    from workbench.graph.protobuf import walk_nodes

    with suppress(OSError, DecodeError):  # `load` reports these later
        graph = onnx.load(model, format="protobuf", load_external_data=False).graph
        tensors = list(graph.initializer)
        for node in (node for outer_node in graph.node for node in walk_nodes(outer_node)):
            for attribute in node.attribute:
                tensors += [attribute.t, *attribute.g.initializer]
        entries = (entry for tensor in tensors for entry in tensor.external_data)
        yield from (model.parent / entry.value for entry in entries if entry.key == "location")


def find_protected_files(*models: Path) -> dict[Path, str]:
    """Return the files of `models`, which a command must not overwrite, each with a description."""
    data_files = [path for model in models for path in _find_external_data_files(model.expanduser())]
    return dict.fromkeys(data_files, "the model's weights") | dict.fromkeys(models, "the model")
