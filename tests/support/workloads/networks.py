"""The real networks that the benchmark times and the tests check, as ONNX models."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import workbench as wb
from tests.support.downloads import download_model

LIGHT_MODEL_DIRECTORY = Path(onnx.__file__).parent / "backend/test/data/light"
MINILM_DIMS = {"batch_size": 1, "sequence_length": 128}


def load_light_model(name, seed=0):
    """Load a network that ships with onnx, and replace its uniform weights with random ones."""
    model, rng = onnx.load(LIGHT_MODEL_DIRECTORY / f"light_{name}.onnx"), np.random.default_rng(seed)
    graph = model.graph
    initializers = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    consumers = {name: (node.op_type, index) for node in graph.node for index, name in enumerate(node.input)}
    shapes = {
        name: array.shape
        for name, array in initializers.items()
        if array.dtype == np.float32 and name in consumers
    }
    shapes |= {n.output[0]: initializers[n.input[0]] for n in graph.node if n.op_type == "ConstantOfShape"}
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    weights = {name: initializers[name] for node in nodes for name in node.input if name in initializers}
    for key, shape in shapes.items():
        if len(shape) > 1:
            fan_in = np.prod(shape[1:]) if consumers[key] == ("Conv", 1) else shape[-1]
            values = rng.standard_normal(shape, np.float32) * (2 / fan_in) ** 0.5
        elif consumers[key] == ("BatchNormalization", 4):  # a variance
            values = rng.uniform(0.7, 1.3, shape)
        elif consumers[key] in (("BatchNormalization", 1), ("Unsqueeze", 0)):  # a scale
            values = rng.uniform(0.5, 0.8, shape)
        else:
            values = rng.normal(0, 0.1, shape)
        weights[key] = values.astype(np.float32)
    tensors = [numpy_helper.from_array(array, key) for key, array in weights.items()]
    inputs = [value for value in graph.input if value.name not in initializers]
    rebuilt = onnx.helper.make_graph(nodes, name, inputs, graph.output, tensors)
    return onnx.helper.make_model(rebuilt, opset_imports=model.opset_import, ir_version=4)


def download_minilm():
    return onnx.load(download_model("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def load_network(name):
    """Return the model called `name` and the `dims` that bind its symbolic dimensions."""
    if name == "minilm":
        return download_minilm(), MINILM_DIMS
    return wb.to_onnx(getattr(wb.examples, name)()) if name in ("dcgan", "mobilenet") else load_light_model(
        name
    ), {}


NETWORKS = ("resnet50", "squeezenet", "shufflenet", "dcgan", "minilm")
OTHER_NETWORKS = ("densenet121", "inception_v2", "vgg19", "mobilenet")
