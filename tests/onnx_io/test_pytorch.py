"""Import of a PyTorch module."""

import pytest

import workbench as wb
from tests.support.onnx_models import (
    IMAGE_INPUTS,
)
from tests.support.oracle import (
    assert_outputs_close,
    list_ops,
)


def test_from_torch_keeps_submodule_names_and_training_mode():
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    layers = {"stem": torch.nn.Conv2d(2, 4, 3), "norm": torch.nn.BatchNorm2d(4), "act": torch.nn.GELU()}
    module = torch.nn.Sequential()
    for name, layer in layers.items():
        module.add_module(name, layer)
    module(torch.randn(4, 2, 5, 7))
    graph = wb.from_torch(module, (torch.from_numpy(IMAGE_INPUTS["x"]),))
    assert module.training and graph.node("stem/Conv").op == "Conv"
    optimized = wb.optimize(graph).graph
    assert list_ops(optimized) == ["Conv", "Gelu"]
    (actual,) = wb.run(optimized, {graph.inputs[0].name: IMAGE_INPUTS["x"]}).values()
    assert_outputs_close(
        {"y": actual}, {"y": module.eval()(torch.from_numpy(IMAGE_INPUTS["x"])).detach().numpy()}
    )
