"""Seeds a graph's random operators, so that two versions of the graph can be compared."""

import zlib
from dataclasses import replace

import onnx
from onnx import helper

from workbench.graph.ir import Graph
from workbench.graph.protobuf import is_random, walk_nodes
from workbench.onnx_io.constant_folding import is_pure


def seed_random_nodes(graph: Graph) -> Graph:
    """Return `graph` with a seed on each unseeded random operator.

    The seed depends on the node's name, so two versions of a graph generate the same random values."""
    nodes = list(graph.nodes)
    for index, node in enumerate(nodes):
        if node.proto is None or is_pure(node):
            continue
        proto = onnx.NodeProto.FromString(node.proto.SerializeToString())
        for inner_index, inner in enumerate(walk_nodes(proto)):
            if is_random(inner) and all(attribute.name != "seed" for attribute in inner.attribute):
                seed = zlib.crc32(f"{node.name} {inner_index}".encode()) % (1 << 24)
                inner.attribute.append(
                    helper.make_attribute("seed", seed if inner.op_type == "Dropout" else float(seed))
                )
                nodes[index] = replace(node, proto=proto)
    return graph if tuple(nodes) == graph.nodes else replace(graph, nodes=tuple(nodes))
