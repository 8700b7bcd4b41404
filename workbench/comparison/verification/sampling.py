"""Choose the elements to check when tensors are too large to compute fully in NumPy.

Sampled positions of each output are propagated backwards through the stages' reads to every earlier tensor."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from workbench.backends.reference import TensorFilter
from workbench.expr.evaluate import GridEvaluator, find_temporary_axes, make_sampled_stage
from workbench.expr.index import linearize_indices
from workbench.expr.scalar import Array, Operand, Reduce, Shape
from workbench.expr.stage import Stage
from workbench.expr.traverse import find_reads, walk_postorder
from workbench.graph.ir import Graph, Tensor

# Work is counted in elements of NumPy temporaries, each of which takes a few nanoseconds.
HUGE_WORK = 1 << 29
HUGE_TENSOR = 1 << 26  # elements
_SAMPLE_SIZES = (1 << 8, 1 << 10, 1 << 12, 1 << 14, 1 << 16)  # positions in an output
_EXTRA_WORK = 1 << 27  # work that a larger sample may add
_MAX_READS = 1 << 23  # of one tensor by one stage; with more, the tensor is computed fully
_GATHER_COST = 4  # of a read at scattered positions, relative to a strided read

Positions = Mapping[Tensor, Array]


class SamplingPlan(NamedTuple):
    size: int  # positions in each output
    stage_positions: Sequence[TensorFilter]  # for each graph


def _estimate_stage_work(stage: Stage) -> int:
    largest = sum(prod(i.extent for i in axes) for axes in find_temporary_axes(stage.body))
    return max(largest, stage.output.size) + stage.flops // 64


def _estimate_graph_work(graph: Graph) -> int:
    return sum(
        _estimate_stage_work(stage)
        for node in graph.nodes
        if node.definition
        for stage in node.definition.stages
    )


def is_huge(graph: Graph) -> bool:
    largest = max((tensor.size for tensor in graph.producers), default=0)
    return largest > HUGE_TENSOR or _estimate_graph_work(graph) > HUGE_WORK


def sample_positions(shape: Shape, count: int, seed: int) -> Array:
    """Return about `count` flat positions in `shape`.

    Errors cluster at the ends of an axis, so half of the coordinates are near one."""
    if prod(shape) <= count:
        return np.arange(prod(shape))
    random, coordinates = np.random.default_rng(seed), []
    for size in shape:
        edge_distances = (size ** random.random(count)).astype(np.int64) - 1
        choices = [edge_distances, size - 1 - edge_distances, *[random.integers(size, size=count)] * 2]
        coordinates.append(np.choose(random.integers(4, size=count), choices))
    return np.union1d(np.ravel_multi_index(coordinates, shape), [0, prod(shape) - 1])


def _merge_positions(arrays: Sequence[Array]) -> Array:
    merged = np.sort(
        np.concatenate([np.zeros(0, np.int64), *arrays])
    )  # `np.unique` hashes, many times slower
    distinct: Array = merged[np.diff(merged, prepend=-1) > 0]
    return distinct


def _find_read_positions(
    stage: Stage, positions: Array, tables: Mapping[Operand, Array], computed: set[Operand]
) -> Iterator[tuple[Operand, Array | None]]:
    """Yield the positions of `computed` tensors that `stage` reads at `positions`. None means all positions."""
    indirect_indices = (
        index for expression in walk_postorder(stage.body) for index in expression.indirect_indices
    )
    is_data_dependent = any(
        read.operand not in tables for index in indirect_indices for read in find_reads(index.value)
    )
    sampled_stage, coordinates = make_sampled_stage(stage, positions)
    reduce_axes = sampled_stage.body.reduce_axes if isinstance(sampled_stage.body, Reduce) else ()
    grid = GridEvaluator(
        {i: range(i.extent) for i in sampled_stage.iterators + reduce_axes},
        {**tables, **coordinates},
        np.array(False),
    )
    for read in (read for read in find_reads(sampled_stage.body) if read.operand in computed):
        if is_data_dependent or prod(i.extent for i in read.iterators) > _MAX_READS:
            yield read.operand, None
        else:
            offsets = grid.evaluate_index(linearize_indices(read.subscripts, read.operand.shape))
            yield read.operand, offsets[(offsets >= 0) & (offsets < read.operand.size)]


def propagate_demand(graph: Graph, outputs: Positions) -> tuple[TensorFilter, int]:
    """Return the positions at which each stage is needed to compute `outputs`, and the estimated work."""
    tensor_demand: dict[Tensor, list[Array | None]] = {t: [outputs.get(t)] for t in graph.outputs}
    stage_positions, work = {}, 0
    for node in reversed(graph.nodes):
        if (definition := node.definition) is None:
            tensor_demand |= {tensor: [None] for tensor in node.operands}
            continue
        operand_demand = {
            x: list(tensor_demand.pop(tensor, ())) for x, tensor in zip(definition.outputs, node.outputs)
        }
        input_tensors = {x: t for x, t in zip(definition.inputs, node.inputs) if x and t in graph.producers}
        computed = {*input_tensors, *(stage.output for stage in definition.stages)}
        stage_positions[node] = node_positions = dict[Operand, Array]()
        for stage in reversed(definition.stages):
            requests = [request for request in operand_demand.get(stage.output, ()) if request is not None]
            cost = full_cost = _estimate_stage_work(stage)
            if len(requests) == len(operand_demand.get(stage.output, ())) and stage.output.size:
                positions = _merge_positions(requests)
                term_count = stage.body.extent if isinstance(stage.body, Reduce) else 1
                cost = len(positions) * term_count * _GATHER_COST * max(len(find_reads(stage.body)), 1)
                if cost < full_cost or cost < _SAMPLE_SIZES[-1]:
                    node_positions[stage.output] = positions
            if stage.output in node_positions:
                operand_reads = list(_find_read_positions(stage, positions, definition.tables, computed))
            else:
                operand_reads, cost = [(operand, None) for operand in stage.operands], full_cost
            for operand, request in operand_reads:
                operand_demand.setdefault(operand, []).append(request)
            work += cost
        for operand, tensor in input_tensors.items():
            assert tensor is not None
            tensor_demand.setdefault(tensor, []).extend(operand_demand.get(operand, ()))
    return stage_positions, work


def sample_output_positions(graph: Graph, count: int, seed: int) -> Positions:
    return {t: sample_positions(t.operand.shape, count, seed) for t in graph.outputs if t.is_static}


def plan_sampling(graphs: Sequence[Graph], seed: int) -> SamplingPlan | None:
    """Plan the largest sample that is cheap. Return None if computing full tensors is cheap, or not much costlier."""
    if not any(map(is_huge, graphs)):
        return None
    plan, max_work = None, sum(map(_estimate_graph_work, graphs)) // 4
    for count in _SAMPLE_SIZES:
        stage_positions, costs = zip(
            *(propagate_demand(graph, sample_output_positions(graph, count, seed)) for graph in graphs)
        )
        if sum(costs) > max_work:
            break
        max_work = max_work if plan else 2 * sum(costs) + _EXTRA_WORK
        plan = SamplingPlan(count, stage_positions)
    return plan
