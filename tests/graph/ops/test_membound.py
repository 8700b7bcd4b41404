"""MemBound can store any definition, and a serialized definition is validated when it is loaded."""

import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.support.definitions import F32, define_stage, make_membound_graph
from tests.support.oracle import assert_outputs_close, list_ops, make_random_array, run_onnxruntime
from tests.support.paths import ROOT
from workbench.expr.index import Iterator
from workbench.expr.scalar import Operand, const
from workbench.graph.ir import Tensor
from workbench.graph.nodes import make_node
from workbench.graph.ops.membound import build_membound_attrs

SAVED_MODEL = ROOT / "tests/data/saved-derived-v1.onnx"


def build_sample_nodes():
    b = wb.GraphBuilder()
    x = b.input("x", (1, 4, 6, 5))
    results = [
        b.conv(x, make_random_array(6, 2, 3, 3), make_random_array(6), pads=1, group=2),
        b.conv_transpose(x, make_random_array(4, 2, 3, 3), strides=2),
        b.softmax(b.cast(x, to="float16")),
        b.gather(x, np.array([[3, -1]]), axis=2),
        b.concat([x, x], axis=1),
        *b.split(x, split=(1, 3), axis=1),
        b.arg_max(x, axis=2),
    ]
    return b.build(results).nodes


@pytest.mark.parametrize("node", build_sample_nodes(), ids=lambda node: node.op)
def test_definition_round_trips_through_membound(node):
    attrs = build_membound_attrs(node.definition)
    assert hash(tuple(attrs.items())) and json.dumps(attrs)
    graph = make_membound_graph(node.definition)
    for definition in (graph.nodes[0].definition, wb.load(wb.to_onnx(graph)).nodes[0].definition):
        assert (definition.inputs, definition.stages) == (node.definition.inputs, node.definition.stages)
        assert definition.outputs == node.definition.outputs
    inputs = {x.name: make_random_array(*x.shape, dtype=x.dtype) for x in graph.inputs}
    inputs = {name: x % 6 if x.dtype.kind == "i" else x for name, x in inputs.items()}
    assert_outputs_close(wb.run(graph, inputs), run_onnxruntime(wb.to_onnx(graph), inputs))


def test_shared_subexpression_is_encoded_once_and_constants_keep_their_bits():
    x, i = Operand("X", (3,), F32), Iterator("i", 3)
    value = x[i] * const(-0.0, F32) + const(np.nan, F32)
    for _ in range(10):
        value = value * value
    definition = define_stage([x], [i], value)
    assert len(build_membound_attrs(definition)["parts"]) < 20
    assert make_membound_graph(definition).nodes[0].definition.stages == definition.stages


def test_stored_v1_file_loads():
    # Never regenerate it: users' files are like this one.
    graph = wb.load(SAVED_MODEL)
    assert list_ops(graph) == ["G2BMM", "GBMM", "MemBound"]
    assert [dict(node.attrs) for node in graph.nodes[:2]] == [{"width": 2, "dilation": 3}] * 2
    kinds = {entry[0] for entry in graph.nodes[2].attrs["parts"]}
    assert len(kinds) == 15 and len(graph.nodes[2].outputs) == 2  # every kind of table entry
    inputs = {
        "q": make_random_array(2, 7, 4),
        "k": make_random_array(2, 7, 4, seed=1),
        "n": np.array([3, -1, 0]),
    }
    assert_outputs_close(wb.run(graph, inputs), run_onnxruntime(SAVED_MODEL, inputs))
    assert_outputs_close(run_onnxruntime(wb.to_onnx(graph), inputs), run_onnxruntime(SAVED_MODEL, inputs))


BASE_ENTRIES = [("input", "float32", (4,)), ("iterator", "i", 4), ("index", 0, ((1, 1),)), ("read", 0, (2,))]
OVERSIZED_ITERATOR = ("iterator", "k", 1 << 41)


def build_entry_chain(make_entry, length):
    """Return `length` table entries, each made by `make_entry` from the index of the entry before it."""
    return [make_entry(index) for index in range(3, 3 + length)]


@pytest.mark.parametrize(
    ("entries", "iterator_indices", "message"),
    [
        ([("index", 1, ((1, 1),)), ("read", 0, (4,))], (1,), "reads positions 1 to 4"),
        ([("read", 0, (2, 2))], (1,), "2 indices"),
        ([], (), "unbound iterator"),
        ([], (1, 1), "iterators repeat"),
        ([("iterator", "i.hi", 2), ("apply", "neg", (3,))], (1, 4), "cannot name an iterator"),
        ([("reduce", "sum", (1,), 3)], (1,), "bound twice"),
        ([("reduce", "sum", (1,), 3), ("apply", "neg", (4,))], (), "not the root"),
        ([("const", "int32", "1"), ("apply", "add", (3, 4))], (1,), "float32 and int32"),
        ([("const", "bool", "2")], (1,), "not a valid bool"),
        ([("cast", 3, "object")], (1,), "not a dtype"),
        ([("apply", "add", (3,))], (1,), "expected length"),
        ([("apply", "eval", (3,))], (1,), "not a valid entry"),
        ([("apply", "neg", (4,))], (1,), "not an earlier scalar"),
        ([("lookup", 3, 4)], (1,), "an index is not an integer"),
        ([("quotient", 2, 0)], (1,), "not an integer from 1"),
        ([("index", 0, ((1, 1 << 48),)), ("position", 4)], (1,), "index exceeds"),
        ([OVERSIZED_ITERATOR, ("reduce", "sum", (4,), 3)], (1,), "more than 2.40 points"),
        ([("input", "float32", (4,))], (1,), "more inputs"),
        (build_entry_chain(lambda index: ("apply", "neg", (index,)), 2000), (1,), "depth exceeds"),
        (build_entry_chain(lambda index: ("apply", "add", (index, index)), 60), (1,), "expanded to a tree"),
        ([("iterator", "j", 1)] * 20_000, (1,), "more than 20000 entries"),
    ],
)
def test_corrupt_table_reports_its_cause(entries, iterator_indices, message):
    table = (*BASE_ENTRIES, *entries, ("stage", "Y", iterator_indices, len(BASE_ENTRIES) + len(entries) - 1))
    attrs = {"operands": ("X",), "parts": table, "results": (len(table) - 1,)}
    with pytest.raises(wb.WorkbenchError, match=message):
        make_node("MemBound", "m", [Tensor("x", (4,), F32)], attrs, ["y"])


@pytest.mark.parametrize(("shape", "dtype"), [((3,), "float32"), ((4,), "int32")])
def test_operand_of_another_type_is_rejected(shape, dtype):
    attrs = {"operands": ("X",), "parts": (*BASE_ENTRIES, ("stage", "Y", (1,), 3)), "results": (4,)}
    with pytest.raises(wb.WorkbenchError, match=r"X must be float32 of shape \(4,\)"):
        make_node("MemBound", "m", [Tensor("x", shape, np.dtype(dtype))], attrs, ["y"])


@given(st.data())
def test_mutated_file_is_rejected_or_runs_safely(data):
    model = wb.to_onnx(wb.load(SAVED_MODEL))
    (attribute,) = model.graph.node[2].attribute
    container = document = json.loads(attribute.s)
    key = data.draw(st.sampled_from(["parts"] * 8 + ["operands", "results"]))
    while isinstance(container[key], list) and container[key] and data.draw(st.integers(0, 9)) < 9:
        container, key = container[key], data.draw(st.integers(0, len(container[key]) - 1))
    container[key] = data.draw(
        st.integers(-2, 30) | st.sampled_from([None, 1.5, True, "", "max", [], {}, 1 << 70])
    )
    attribute.s = json.dumps(document).encode()
    with suppress(wb.WorkbenchError):
        graph = wb.load(model)
        inputs = {
            "q": make_random_array(2, 7, 4),
            "k": make_random_array(2, 7, 4, seed=1),
            "n": np.array([3, -1, 0]),
        }
        assert_outputs_close(wb.run(graph, inputs), wb.run(graph, inputs, "reference"))
