"""Parses an ONNX file, without its external data.

It rejects files that are truncated, are in another format, or exceed the limits on size and node count."""

import os
from collections.abc import Sequence
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from workbench.graph.nodes import MAX_NODES
from workbench.graph.protobuf import (
    DOMAIN,
    MAX_FILE_BYTES,
    iter_subgraphs,
)
from workbench.support.errors import WorkbenchError
from workbench.support.files import describe_foreign_format
from workbench.support.memory import require_memory

_MAX_CALL_DEPTH = 100  # of local functions and subgraphs

ModelSource = str | os.PathLike[str] | onnx.ModelProto


def read_model(source: ModelSource) -> tuple[onnx.ModelProto, Path | None]:
    """Return the model without its external data, and its path, which is None if `source` is a ModelProto."""
    if isinstance(source, onnx.ModelProto):
        model, path, name = source, None, "The model"
    elif isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(source))
        model, name = _read_file(path), repr(os.fspath(source))
    else:
        raise WorkbenchError(f"source must be a path or an onnx.ModelProto, got {type(source).__name__}.")
    # A file truncated between two fields still parses. The opsets follow the graph, so they are then missing.
    if not model.graph.output or not model.opset_import:
        missing = "operator set" if model.graph.output else "graph with outputs"
        raise WorkbenchError(f"{name} has no {missing}: it is empty, truncated or not ONNX.")
    if _count_inlined_nodes(model) > MAX_NODES:
        raise WorkbenchError(
            f"{name} has too many nodes; the limit is {MAX_NODES:,}. "
            "Extract a subgraph with onnx.utils.extract_model."
        )
    return model, path


def _read_file(path: Path) -> onnx.ModelProto:
    name = repr(str(path))
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise WorkbenchError(f"Cannot open {name}: it is a directory or a device. Name an ONNX file.")
        if description := describe_foreign_format(path):
            raise WorkbenchError(f"{name} is not ONNX but {description}.")
        if size > MAX_FILE_BYTES:
            raise WorkbenchError(
                f"{name} exceeds 2 GiB, the limit for an ONNX file. Is it a model's external data?"
            )
        require_memory(2 * size, f"Reading {name}", "Save its weights as external data, which halves that.")
        return onnx.load(path, format="protobuf", load_external_data=False)
    except (OSError, ValueError) as error:
        raise WorkbenchError(f"Cannot open {name}: {getattr(error, 'strerror', error)}.") from error
    except DecodeError as error:
        raise WorkbenchError(f"{name} is truncated, damaged or not ONNX.") from error


def _count_inlined_nodes(model: onnx.ModelProto) -> int:
    """Return the node count of `model` after inlining. Counting stops once it exceeds `MAX_NODES`."""
    bodies = {(f.domain, f.name, f.overload): f.node for f in model.functions if f.domain != DOMAIN}
    function_node_counts: dict[tuple[str, str, str], int] = {}

    def count_nodes(nodes: Sequence[onnx.NodeProto], depth: int) -> int:
        if depth > _MAX_CALL_DEPTH:
            raise WorkbenchError(
                f"The model's functions are recursive, or nest more than {_MAX_CALL_DEPTH} deep."
            )
        node_count = len(nodes)
        for node in nodes:
            if node_count > MAX_NODES:
                break
            if bodies and (key := (node.domain, node.op_type, node.overload)) in bodies:
                if key not in function_node_counts:
                    function_node_counts[key] = count_nodes(bodies[key], depth + 1)
                node_count += function_node_counts[key]
            if node.attribute:
                node_count += sum(count_nodes(graph.node, depth + 1) for graph in iter_subgraphs(node))
        return node_count

    return count_nodes(model.graph.node, 0)
