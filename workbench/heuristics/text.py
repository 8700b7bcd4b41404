"""Read and decode text files, with errors that name the file and the line."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workbench.support.errors import WorkbenchError

FilePath = str | os.PathLike[str]
MAX_BYTES = 64 << 20
TOO_LARGE = f"The input is larger than the limit of {MAX_BYTES >> 20} MiB. Check that it is the right file."


@contextmanager
def open_text(path: FilePath, encoding: str = "utf-8") -> Iterator[str]:
    """Yield the text of the file at `path`. A WorkbenchError raised in the block is prefixed with `path`."""
    if not isinstance(path, (str, os.PathLike)):
        raise WorkbenchError(f"path must be a file's path, got {type(path).__name__}.")
    name = os.fspath(path)
    try:
        with Path(os.path.expanduser(name)).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise WorkbenchError(f"Cannot read {name[:200]!r}: {reason}. Check the path.") from error
    if len(data) > MAX_BYTES:
        raise WorkbenchError(f"{name}: {TOO_LARGE}")
    try:
        yield decode_text(data, encoding)
    except WorkbenchError as error:
        raise WorkbenchError(f"{name}: {error}") from None


def decode_text(data: bytes, encoding: str = "utf-8") -> str:
    try:
        text = data.decode(encoding)
    except LookupError:
        raise WorkbenchError(f"There is no encoding named {encoding!r}. Try 'utf-8' or 'cp1252'.") from None
    except UnicodeDecodeError as error:
        line = len(data[: error.start + 1].splitlines())
        raise WorkbenchError(f"line {line}: This is not {encoding} text. Save the file as UTF-8.") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise WorkbenchError(f"line {line}: A zero byte means binary data or UTF-16. Save it as UTF-8 text.")
    return text


def quote_excerpt(text: str) -> str:
    """Quote `text` for an error message, truncated to 40 characters."""
    return repr(text if len(text) <= 40 else text[:40] + "…")


def to_snake_case(name: object) -> str:
    """Convert `name` to snake case: `Time (ms)` to `time_ms`, and `GemmType` to `gemm_type`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name))
    return "_".join(re.findall(r"[^\W_]+", spaced.casefold()))
