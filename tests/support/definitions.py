"""Builds operator definitions, and graphs that hold one."""

import numpy as np

from workbench.expr.stage import Draft
from workbench.graph.ir import Graph, Tensor
from workbench.graph.nodes import make_node
from workbench.graph.ops.membound import build_membound_attrs

F32 = np.dtype("float32")


def define_stage(inputs, iterators, body):
    draft = Draft(inputs)
    return draft.build_definition([draft.stage("Y", iterators, body)])


def make_membound_graph(definition):
    """Return a graph of one MemBound node that computes `definition`."""
    inputs = tuple(Tensor(x.name, x.shape, x.dtype) for x in definition.inputs)
    names = [f"y{index}" for index in range(len(definition.outputs))]
    node = make_node("MemBound", "m", inputs, build_membound_attrs(definition), names)
    return Graph(inputs, node.outputs, (node,))
