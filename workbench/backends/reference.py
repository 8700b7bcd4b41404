"""The reference backend: evaluates every stage in NumPy, in order, with no fusion or reordering."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

from workbench.backends.opaque import OPAQUE_DETAIL, OpaqueCall
from workbench.backends.program import NamedArrays, Program
from workbench.expr.evaluate import evaluate_sampled
from workbench.expr.scalar import Array, Operand
from workbench.graph.algorithms import compute_peak_bytes, group_opaque_nodes
from workbench.graph.ir import Graph, Node, Tensor
from workbench.schedule.machine import Target
from workbench.support.errors import WorkbenchError
from workbench.support.memory import require_memory

TensorFilter = Mapping[Node, Mapping[Operand, Array]]  # the positions to compute, for each sampled stage
Perturbation = Callable[
    [Node, str, Any], Any
]  # returns a replacement for the named operand or result of a node


class ReferenceProgram(Program):
    backend = "reference"

    def __init__(self, graph: Graph, machine: Target) -> None:
        super().__init__(graph, machine)
        self._steps = [
            OpaqueCall(graph, nodes, 1, returns_intermediates=True) if nodes[0].is_opaque else nodes[0]
            for nodes in group_opaque_nodes(graph.nodes)
        ]
        self.kernels = tuple(
            self._kernel([step], "reference", "NumPy", step.formula)
            if isinstance(step, Node)
            else self._kernel(step.nodes, "opaque", OPAQUE_DETAIL, step.source)
            for step in self._steps
        )
        self._last_read = {tensor.name: step for step in self._steps for tensor in step.inputs if tensor}
        self._peak_bytes = compute_peak_bytes(graph)

    def trace(self, inputs: Mapping[str, Any]) -> NamedArrays:
        """Return the value of every tensor that is not a constant."""
        require_memory(sum(tensor.nbytes for tensor in self.graph.producers), f"Tracing {self.graph.name!r}")
        return self._evaluate(self.validate_inputs(inputs), keeps_all=True)

    def probe(
        self, inputs: Mapping[str, Any], demand: TensorFilter | None, perturb: Perturbation | None = None
    ) -> NamedArrays:
        """Return the outputs, as a `Sample` where `demand` restricts them. `perturb` maps each operand and result."""
        if not demand:
            require_memory(self._peak_bytes, f"Running {self.graph.name!r}")
        tensor_values = self._evaluate(self.validate_inputs(inputs), demand=demand, perturb=perturb)
        return {name: get_tensor_value(tensor, tensor_values) for name, tensor in self._outputs.items()}

    def _evaluate(
        self,
        inputs: NamedArrays,
        keeps_all: bool = False,
        on_kernel_end: Callable[[], None] | None = None,
        demand: TensorFilter | None = None,
        perturb: Perturbation | None = None,
    ) -> NamedArrays:
        values = dict(inputs)
        for step in self._steps:
            node = step if isinstance(step, Node) else step.nodes[0]
            arrays = [get_tensor_value(tensor, values) if tensor else None for tensor in step.inputs]
            if perturb:
                arrays = [
                    tensor and perturb(node, tensor.name, array) for tensor, array in zip(step.inputs, arrays)
                ]
            results = (
                step(arrays) if isinstance(step, OpaqueCall) else _evaluate_node(node, arrays, demand or {})
            )
            for tensor, result in zip(step.outputs, results):
                values[tensor.name] = perturb(node, f"{tensor.name} made", result) if perturb else result
            for name in (
                () if keeps_all else (tensor.name for tensor in (*step.inputs, *step.outputs) if tensor)
            ):
                if self._last_read.get(name, step) is step and name not in self._outputs:
                    values.pop(name, None)
            if on_kernel_end:
                on_kernel_end()
        return values

    def _run(self, values: NamedArrays, out: NamedArrays, lap: Callable[[], None] | None) -> NamedArrays:
        require_memory(self._peak_bytes, f"Running {self.graph.name!r}")
        tensor_values = self._evaluate(values, on_kernel_end=lap)
        return {
            name: tensor_values[name]
            if tensor in self.graph.producers
            else deepcopy(get_tensor_value(tensor, tensor_values))
            for name, tensor in self._outputs.items()
        }


def _evaluate_node(node: Node, arrays: list[Any], demand: TensorFilter) -> list[Any]:
    assert node.definition is not None
    try:
        return evaluate_sampled(node.definition, arrays, demand.get(node, {}))
    except (WorkbenchError, MemoryError) as error:
        raise WorkbenchError(f"{node.op} {node.name!r}: {error}") from error


def get_tensor_value(tensor: Tensor, values: Mapping[str, Any]) -> Any:
    return values[tensor.name] if tensor.value is None else tensor.value
