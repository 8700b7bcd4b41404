"""The differences between opsets, and an editable copy of one node, which `upgrade` and `downgrade` both use.

Operator definitions follow `DEFINED_OPSET` and later opsets. An ONNX file has one opset for all standard operators,
those in its functions included, so a graph with an old opaque node is saved in that node's opset."""

from collections.abc import MutableMapping
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from workbench.expr.scalar import Array, Shape
from workbench.graph.ir import Tensor, make_constant
from workbench.graph.naming import NameGenerator
from workbench.graph.protobuf import decode_attribute
from workbench.support.errors import WorkbenchError

DEFINED_OPSET = 18
SOFTMAX_OPERATORS = ("Softmax", "LogSoftmax", "Hardmax")  # before opset 13 they flatten from `axis` on
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")

# The opset in which attributes became inputs 1, 2, ..., and the dtype of each. None is the dtype of input 0.
# The empty name is an input that was never an attribute.
ATTRIBUTE_INPUTS: dict[str, tuple[int, dict[str, str | None]]] = {
    "Clip": (11, {"min": None, "max": None}),
    "DFT": (20, {"": None, "axis": "int64"}),
    "Dropout": (12, {"ratio": "float32"}),
    "Pad": (11, {"pads": "int64", "value": None}),
    "ReduceSum": (13, {"axes": "int64"}),
    "Reshape": (5, {"shape": "int64"}),
    "Slice": (10, {"starts": "int64", "ends": "int64", "axes": "int64"}),
    "Split": (13, {"split": "int64"}),
    "Squeeze": (13, {"axes": "int64"}),
    "TopK": (10, {"k": "int64"}),
    "Unsqueeze": (13, {"axes": "int64"}),
    "Upsample": (9, {"scales": "float32"}),
    **{f"Reduce{name}": (18, {"axes": "int64"}) for name in _REDUCTIONS},
}


class OpsetError(WorkbenchError):
    """A node has no equivalent in the requested opset."""


@cache
def get_schema(op: str, opset: int) -> Any:
    """Return the schema of the standard operator `op` in `opset`, or None."""
    return onnx.defs.get_schema(op, opset) if onnx.defs.has(op, opset) else None


@cache
def get_default_attributes(op: str, opset: int) -> dict[str, Any]:
    """Return every attribute that `op` has in `opset`, with its default value or None."""
    schema = get_schema(op, opset)
    defaults = {name: formal.default_value for name, formal in schema.attributes.items()} if schema else {}
    return {name: decode_attribute(value) if value.type else None for name, value in defaults.items()}


class OnnxNodeEditor:
    """A copy of a node, and the nodes that are inserted before and after it.

    `tensors` holds what is known of the tensors in scope. New constants are added to it."""

    def __init__(
        self, proto: onnx.NodeProto, tensors: MutableMapping[str, Tensor], names: NameGenerator
    ) -> None:
        self.proto = onnx.NodeProto()
        self.proto.CopyFrom(proto)
        self.nodes = [self.proto]
        self.tensors, self.names = tensors, names

    @property
    def op(self) -> str:
        return str(self.proto.op_type)

    def get_input_name(self, index: int) -> str:
        return str(self.proto.input[index]) if index < len(self.proto.input) else ""

    def get_input(self, index: int) -> Tensor:
        name = self.get_input_name(index)
        return self.tensors.get(name) or Tensor(name, None, None)

    def set_input(self, index: int, name: str) -> None:
        inputs = [*self.proto.input, *[""] * (index + 1 - len(self.proto.input))]
        inputs[index] = name
        while inputs and not inputs[-1]:
            inputs.pop()
        self.proto.input[:] = inputs

    def require_shape(self, index: int) -> Shape:
        tensor = self.get_input(index)
        if tensor.shape is None:
            raise OpsetError(f"the shape of {tensor.name!r} is unknown.")
        return tensor.shape

    def pop_constant_input(self, index: int) -> Array | None:
        """Remove input `index` and return its value, or None if it is omitted."""
        tensor = self.get_input(index)
        if tensor.name and tensor.value is None:
            raise OpsetError(f"its input {tensor.name!r} must be a constant.")
        self.set_input(index, "")
        return tensor.value

    def get_attribute(self, name: str, default: Any = None) -> Any:
        return next((decode_attribute(a) for a in self.proto.attribute if a.name == name), default)

    def pop_attribute(self, name: str, default: Any = None) -> Any:
        for index, attribute in enumerate(self.proto.attribute):
            if attribute.name == name:
                value = decode_attribute(attribute)
                del self.proto.attribute[index]
                return value
        return default

    def set_attribute(self, name: str, value: Any) -> None:
        self.pop_attribute(name)
        self.proto.attribute.append(helper.make_attribute(name, value))

    def insert_before(self, op: str, *inputs: str, **attrs: Any) -> str:
        """Insert a node before this one, and return the name of its output."""
        output = self.names.generate_name(f"{self.proto.output[0]}.{op.lower()}")
        index = next(index for index, node in enumerate(self.nodes) if node is self.proto)
        self.nodes.insert(index, helper.make_node(op, inputs, [output], **attrs))
        return output

    def insert_after(self, op: str, *inputs: str, **attrs: Any) -> None:
        """Pass the first output through one more node, whose other inputs are `inputs`."""
        last = self.nodes[-1]
        output, last.output[0] = (
            last.output[0],
            self.names.generate_name(f"{last.output[0]}.{last.op_type.lower()}"),
        )
        self.nodes.append(helper.make_node(op, [last.output[0], *inputs], [output], **attrs))

    def add_constant(self, value: Any, dtype: Any = "int64") -> str:
        with np.errstate(over="ignore"):
            array = np.array(value).astype(dtype)
        name = self.insert_before("Constant", value=numpy_helper.from_array(array))
        self.tensors[name] = make_constant(name, array)
        return name
