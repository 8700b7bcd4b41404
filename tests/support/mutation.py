"""Mutation testing for `verify`: mutates graphs, and counts the mutants that it rejects."""

from collections import Counter
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

import numpy as np

import workbench as wb
from workbench.graph.ir import make_constant
from workbench.graph.nodes import make_node

OPERATOR_REPLACEMENTS = {
    "Add": ("Sub", "Mul", "Max"),
    "Sub": ("Add",),
    "Mul": ("Add", "Div"),
    "Div": ("Mul",),
    "Pow": ("Mul",),
    "Relu": ("LeakyRelu", "Abs", "Identity", "Elu", "Gelu"),
    "Clip": ("Relu",),
    "Tanh": ("Erf", "Softsign", "Sigmoid"),
    "Erf": ("Tanh",),
    "Sqrt": ("Abs",),
    "Gelu": ("Relu", "HardSwish", "Mish"),
    "Softmax": ("LogSoftmax",),
    "MaxPool": ("AveragePool",),
    "AveragePool": ("MaxPool",),
    "GlobalAveragePool": ("GlobalMaxPool",),
    "ReduceMean": ("ReduceSum", "ReduceMax"),
}
PROBE_GAINS = (1, 1, 1, 10, 100, 0.01)
MAX_ATTEMPTS = 1000


class Mutant(NamedTuple):
    graph: wb.Graph
    description: str
    node: wb.Node  # before the mutation
    index: tuple = ()  # of the changed elements of a constant


def choose_option(rng, options):
    return options[rng.integers(len(options))]


def replace_node(graph, node, op=None, inputs=None, attrs=None):
    """Return `graph` with `node` modified.

    Raise WorkbenchError if the new node is invalid or changes an output's type."""
    inputs, attrs = inputs or node.inputs, node.attrs if attrs is None else attrs
    mutated = make_node(op or node.op, node.name, inputs, attrs, node.outputs)
    return replace(graph, nodes=tuple(mutated if other is node else other for other in graph.nodes))


def mutate_constant(graph, node, rng, is_channel):
    """Change one element, or one slice along an axis, of a float constant."""
    tensors = [t for t in node.operands if t.is_constant and t.dtype.kind == "f"]
    if not tensors or (is_channel and all(t.size == 1 for t in tensors)):
        return None
    tensor = choose_option(rng, [t for t in tensors if t.size > 1 or not is_channel])
    values, index = tensor.value.copy(), tuple(int(rng.integers(extent)) for extent in tensor.shape)
    if is_channel:
        axis = choose_option(rng, [axis for axis, extent in enumerate(tensor.shape) if extent > 1])
        index = (*[slice(None)] * axis, index[axis])
    factor = choose_option(rng, (0, -1, 0.95, 1.3))
    values[index] *= factor
    mutated = make_constant(tensor.name, values)
    nodes = tuple(other.replace_inputs({tensor: mutated}) for other in graph.nodes)
    subscript = ", ".join(":" if isinstance(i, slice) else str(i) for i in index)
    return Mutant(replace(graph, nodes=nodes), f"{tensor.name}[{subscript}] *= {factor}", node, index)


def list_attribute_changes(node):
    attrs = node.attrs
    changes = [{name: value * 10} for name, value in attrs.items() if isinstance(value, float)]
    if any(pads := attrs.get("pads") or ()) and node.op != "Pad":
        half = len(pads) // 2
        changes.append({"pads": (*[0] * half, *(a + b for a, b in zip(pads, pads[half:])))})
        changes.append({"pads": tuple(2 * pad for pad in pads), "dilations": (2,) * half})
    if node.op in ("Softmax", "LayerNormalization"):
        changes.append({"axis": -2})
    if node.op in ("BatchNormalization", "LayerNormalization"):
        changes.append({"epsilon": 1e-3})
    if node.op == "Transpose":
        changes.append({"perm": (*attrs["perm"][:-2], *attrs["perm"][:-3:-1])})
    changes_by_op = {
        "Gelu": {"approximate": "tanh"},
        "AveragePool": {"count_include_pad": 1},
        "Pad": {"mode": "edge"},
    }
    return changes + ([changes_by_op[node.op]] if node.op in changes_by_op else [])


def mutate_attribute(graph, node, rng):
    if not (changes := list_attribute_changes(node)):
        return None
    change = choose_option(rng, changes)
    return Mutant(replace_node(graph, node, attrs={**node.attrs, **change}), f"{node.name}: {change}", node)


def mutate_operator(graph, node, rng):
    if node.op not in OPERATOR_REPLACEMENTS:
        return None
    op = choose_option(rng, OPERATOR_REPLACEMENTS[node.op])
    kept_attributes = ("kernel_shape", "strides", "pads", "axes", "axis", "keepdims")
    attrs = {name: value for name, value in node.attrs.items() if name in kept_attributes}
    inputs = node.inputs[:1] if node.op == "Clip" else None
    return Mutant(replace_node(graph, node, op, inputs, attrs), f"{node.name}: {node.op} -> {op}", node)


def mutate_operand_order(graph, node, rng):
    if len(node.operands) < 2 or node.op in ("Add", "Mul"):  # those commute
        return None
    inputs, (i, j) = list(node.inputs), sorted(rng.choice(len(node.inputs), 2, replace=False))
    inputs[i], inputs[j] = inputs[j], inputs[i]
    return Mutant(replace_node(graph, node, inputs=inputs), f"{node.name}: operands {i} and {j}", node)


MUTATORS = {
    "weight": partial(mutate_constant, is_channel=False),
    "channel": partial(mutate_constant, is_channel=True),
    "attribute": mutate_attribute,
    "operator": mutate_operator,
    "operand order": mutate_operand_order,
}


def make_probe(graph, seed, mutant=None):
    """Return random inputs, generated without `verify`. A token selects the table row that `mutant` changed."""
    rng, inputs = np.random.default_rng([seed, 99]), {}
    for tensor in graph.inputs:
        if tensor.dtype.kind == "f":
            values = rng.standard_normal(tensor.shape) * PROBE_GAINS[seed]
        else:
            values = rng.integers(30_000 if tensor.name == "input_ids" else 2, size=tensor.shape)
        inputs[tensor.name] = values.astype(tensor.dtype)
    if mutant and mutant.node.op == "Gather" and mutant.index and isinstance(mutant.index[0], int):
        inputs.get(mutant.node.inputs[1].name, np.zeros(1)).flat[0] = mutant.index[0]
    return inputs


@cache
def compile_oracle(graph):
    return wb.compile(graph, "onnxruntime", threads=1, optimize=False)


def can_change_output(graph, mutant):
    """Return whether `mutant` changes any output bit on any probe, on onnxruntime without optimization."""
    # A key's bias adds a constant to each row of scores, which Softmax cancels up to rounding.
    if mutant.index and ".key.bias[" in mutant.description:
        return False
    original, mutated = (
        compile_oracle(graph),
        wb.compile(mutant.graph, "onnxruntime", threads=1, optimize=False),
    )
    for seed in range(len(PROBE_GAINS)):
        inputs = make_probe(graph, seed, mutant)
        if not all(map(np.array_equal, original(inputs).values(), mutated(inputs).values())):
            return True
    return False


def generate_mutant(graphs, seed, index):
    """Return mutant `index` as (network, kind, mutant), and the number of equivalent mutants that were excluded."""
    rng, kind = np.random.default_rng([seed, index]), list(MUTATORS)[index % len(MUTATORS)]
    weights = np.array([min(len(graph.nodes), 40) for graph in graphs.values()])
    excluded_count = 0
    for attempt in range(MAX_ATTEMPTS):
        if attempt % 200 == 0:  # a network may have no node for this kind of mutation
            name = str(rng.choice(list(graphs), p=weights / weights.sum()))
        graph = graphs[name]
        try:
            mutant = MUTATORS[kind](graph, choose_option(rng, graph.nodes), rng)
            if mutant and can_change_output(graph, mutant):
                return (name, kind, mutant), excluded_count
        except wb.WorkbenchError:  # the mutated graph is invalid
            continue
        excluded_count += mutant is not None
    raise RuntimeError(f"No {kind} mutant was found in {MAX_ATTEMPTS} attempts.")


def classify_result(verification):
    return "missed" if verification.ok else "inconclusive" if verification.inconclusive else "mismatch"


def run_mutants(graphs, seed, indices, optimize=False):
    """Print a line for each mutant, and return the counts by (kind, outcome)."""
    counts = Counter()
    for index in indices:
        (name, kind, mutant), excluded_count = generate_mutant(graphs, seed, index)
        mutated = wb.optimize(mutant.graph, "onnxruntime", budget=0).graph if optimize else mutant.graph
        verification = wb.verify(graphs[name], replace(mutated, steps=()))
        counts[kind, outcome := classify_result(verification)] += 1
        counts[kind, "excluded"] += excluded_count
        print(f"{index:4} {outcome:12} {verification.error:8.1e} {name}: {mutant.description}", flush=True)
    return counts


def convert_to_float16(graph):
    tensors = {
        t: make_constant(t.name, np.maximum(t.value, -6e4).astype("float16"))
        for t in graph.constants
        if t.dtype == "float32"
    }
    tensors |= {t: replace(t, dtype=np.dtype("float16")) for t in graph.inputs if t.dtype == "float32"}
    nodes = []
    for node in graph.nodes:
        inputs = [tensor and tensors.get(tensor, tensor) for tensor in node.inputs]
        attrs = {**node.attrs, "to": "float16"} if node.attrs.get("to") == "float32" else node.attrs
        nodes.append(make_node(node.op, node.name, inputs, attrs, [tensor.name for tensor in node.outputs]))
        tensors |= zip(node.outputs, nodes[-1].outputs)
    return graph.extract_subgraph(nodes, [tensors[tensor] for tensor in graph.outputs])


def iterate_rewrites(graph):
    """Yield (label, original, correct rewrite or program)."""
    for label, source in (("float32", graph), ("float16", convert_to_float16(graph))):
        result = wb.optimize(source, budget=0)
        yield f"{label} optimize", source, result.graph
        yield f"{label} optimize on cpu", source, wb.compile(result.graph, threads=1)
    yield "onnxruntime", graph, wb.compile(graph, "onnxruntime", threads=1)
    yield "infer_layout", graph, wb.infer_layout(graph, prefer="NHWC").graph
    contractions = [node for node in graph.nodes if node.op in ("Conv", "ConvTranspose", "MatMul")]
    convolutions_3x3 = [
        node
        for node in contractions
        if node.inputs[1].shape[2:] == (3, 3) and set(node.attrs.get("strides") or [1]) == {1}
    ]
    candidates = [wb.mutate(graph, node=node.name)[1:3] for node in (convolutions_3x3 or contractions)[:1]]
    candidates += [
        wb.mutate(graph, ["winograd", 8, 8, 6, 90], node.name)[1:3] for node in convolutions_3x3[:1]
    ]
    for candidate in chain.from_iterable(candidates):
        yield ", ".join(step.rule for step in candidate.steps), graph, candidate.graph


def run_rewrites(graphs):
    """Print a line for each correct rewrite, and return the counts by outcome."""
    counts = Counter()
    for name, graph in graphs.items():
        for label, original, rewritten in iterate_rewrites(graph):
            verification = wb.verify(original, rewritten)
            counts["passed" if verification.ok else "false alarms"] += 1
            print(f"{name}, {label}: {verification}", flush=True)
    return counts
