"""Normalizes a parsed model for the importer.

It resolves the opsets, inlines local functions, and sorts the nodes topologically."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import onnx
from onnx import helper

from workbench.graph.ir import DEFAULT_OPSET
from workbench.graph.protobuf import (
    DOMAIN,
    DOMAIN_VERSION,
    STANDARD_DOMAINS,
    find_captured_names,
    iter_subgraphs,
    walk_nodes,
)
from workbench.onnx_io.importer.inlining import inline_functions
from workbench.support.errors import WorkbenchError


def get_opsets(model: onnx.ModelProto) -> dict[str, int]:
    """Return the version of each domain. The standard domain has the empty name, and is always present."""
    # onnxruntime takes the latest version of a domain that a model does not import.
    opsets = {"": DEFAULT_OPSET, "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}
    for entry in (entry for owner in (*model.functions, model) for entry in owner.opset_import):
        opsets["" if entry.domain in STANDARD_DOMAINS else entry.domain] = entry.version
    if not 0 < opsets[""] <= onnx.defs.onnx_opset_version():
        raise WorkbenchError(
            f"The model uses opset {opsets['']}, which the installed onnx does not support. Upgrade onnx."
        )
    if opsets.get(DOMAIN, 0) > DOMAIN_VERSION:
        raise WorkbenchError("The model was saved by a later release of the workbench. Upgrade to open it.")
    return opsets


def copy_header(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of `model` without its functions and its graph's contents, and with the opsets of
    `get_opsets`."""
    fields = {field.name: value for field, value in model.ListFields()}
    header = onnx.ModelProto(
        **{k: v for k, v in fields.items() if k not in ("graph", "functions", "opset_import")}
    )
    header.opset_import.extend(helper.make_opsetid(*entry) for entry in get_opsets(model).items())
    header.graph.doc_string = model.graph.doc_string
    header.graph.metadata_props.extend(model.graph.metadata_props)
    return header


def sort_nodes(protos: Sequence[onnx.NodeProto], defined_names: Collection[str]) -> list[onnx.NodeProto]:
    """Return `protos` in topological order, which some exporters do not write. `defined_names` are in scope."""
    ready_names = {"", *defined_names}
    blocked_nodes: dict[str, list[onnx.NodeProto]] = defaultdict(list)
    sorted_nodes, stack = [], list(reversed(protos))
    while stack:
        proto = stack.pop()
        missing = next(
            (name for name in (*proto.input, *find_captured_names(proto)) if name not in ready_names), None
        )
        if missing is not None:
            blocked_nodes[missing].append(proto)
            continue
        sorted_nodes.append(proto)
        for name in filter(None, proto.output):
            if name in ready_names:
                raise WorkbenchError(f"The tensor {name!r} is defined twice.")
            ready_names.add(name)
            stack += blocked_nodes.pop(name, [])
    for name, (proto, *_) in blocked_nodes.items():
        raise WorkbenchError(f"{proto.op_type} {proto.name!r} reads {name!r}, which no earlier node defines.")
    return sorted_nodes


def extract_nodes(model: onnx.ModelProto, weights: Collection[str]) -> list[onnx.NodeProto]:
    """Return sorted copies of the nodes of `model`, with functions inlined. Omit Constants that are among
    `weights`."""
    skeleton = copy_header(model)
    skeleton.graph.node.extend(
        n
        for n in model.graph.node
        if n.op_type != "Constant" or any(name not in weights for name in n.output)
    )
    defined_names = dict.fromkeys([*(value.name for value in model.graph.input), *weights])
    # The importer rebuilds custom operators from their `definition` attribute, but only in the main graph.
    subgraph_domains = {node.domain for outer in skeleton.graph.node for node in list(walk_nodes(outer))[1:]}
    functions = [
        function for function in model.functions if function.domain != DOMAIN or DOMAIN in subgraph_domains
    ]
    if functions:
        skeleton.graph.input.extend(onnx.ValueInfoProto(name=name) for name in defined_names)
        try:
            skeleton = inline_functions(skeleton, functions)
        except (RuntimeError, onnx.checker.ValidationError) as error:
            raise WorkbenchError(f"The model's local functions cannot be inlined: {error}") from error
    for node in (node for outer in skeleton.graph.node for node in walk_nodes(outer)):
        if node.domain == "ai.onnx":
            node.domain = ""
        # Before IR version 4, a subgraph had to list its initializers as inputs. Since then it must not.
        for graph in iter_subgraphs(node) if model.ir_version < 4 else ():
            initializers = {tensor.name for tensor in graph.initializer}
            for value in [value for value in graph.input if value.name in initializers]:
                graph.input.remove(value)
    return sort_nodes(skeleton.graph.node, defined_names)
