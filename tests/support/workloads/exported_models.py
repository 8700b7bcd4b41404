"""Models as real exporters write them, and the check that each one opens, optimizes and saves."""

import warnings
from functools import partial
from xml.etree import ElementTree

import numpy as np
import onnx
import torch
from torch import nn
from torch.nn import functional

import workbench as wb
from tests.support.downloads import download_model
from tests.support.oracle import run_onnxruntime
from workbench.comparison.arrays import compare_arrays


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def make_block(in_channels, out_channels):
            return nn.Sequential(
                nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.BatchNorm2d(out_channels), nn.SiLU()
            )

        self.down = nn.ModuleList([make_block(3, 6), make_block(6, 12), make_block(12, 24)])
        self.upsample, self.norm = nn.ConvTranspose2d(24, 12, 2, 2), nn.GroupNorm(3, 12)
        self.up, self.head = nn.ModuleList([make_block(24, 12), make_block(18, 6)]), nn.Conv2d(6, 2, 1)

    def forward(self, x):
        top = self.down[0](x)
        middle = self.down[1](functional.max_pool2d(top, 2))
        x = self.norm(self.upsample(self.down[2](functional.avg_pool2d(middle, 2))))
        x = functional.pad(x, [0, middle.shape[3] - x.shape[3], 0, middle.shape[2] - x.shape[2]])
        x = self.up[0](torch.cat([middle, x], 1))
        x = functional.interpolate(x, top.shape[2:], mode="bilinear", align_corners=False)
        logits = self.head(self.up[1](torch.cat([top, x], 1)))
        return logits, logits.softmax(1)


class Detector(nn.Module):
    """One scale of anchors, decoded in place, and then a selection whose size depends on the data."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(12, 16, 3, 2, 1), nn.LeakyReLU(0.1), nn.Conv2d(16, 3 * 7, 1))

    def forward(self, x):
        x = self.body(torch.cat([x[..., i::2, j::2] for i in (0, 1) for j in (0, 1)], 1))
        batch, _, height, width = x.shape
        x = x.view(batch, 3, 7, height, width).permute(0, 1, 3, 4, 2).sigmoid()
        grid = torch.stack(torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij"), -1)
        center, size, scores = x.split([2, 2, 3], -1)
        boxes = torch.cat([(center * 2 - 0.5 + grid) * 4, (size * 2) ** 2], -1).view(batch, -1, 4)
        best_scores = scores.reshape(batch, -1, 3).max(-1).values
        return boxes, best_scores.topk(5).values, boxes[best_scores > 0.6]


class VisionTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 48, 8, 8)
        self.token, self.positions = nn.Parameter(torch.randn(1, 1, 48)), nn.Parameter(torch.randn(1, 17, 48))
        layer = nn.TransformerEncoderLayer(48, 4, 96, activation="gelu", batch_first=True, norm_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2, nn.LayerNorm(48), False), nn.Linear(48, 10)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1) + self.positions
        return self.head(self.encoder(x)[:, :1].squeeze(1))


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.positions, self.norm = (
            nn.Embedding(100, 32),
            nn.Embedding(64, 32),
            nn.LayerNorm(32),
        )
        self.qkv_layers, self.attention_norm = (
            nn.ModuleList(nn.Linear(32, 96) for _ in range(2)),
            nn.LayerNorm(32, bias=False),
        )
        self.feed_forward = nn.Sequential(nn.Linear(32, 64), nn.GELU("tanh"), nn.Linear(64, 32))
        self.register_buffer("causal", torch.ones(64, 64).tril())

    def forward(self, tokens):
        batch, length = tokens.shape
        x = self.embedding(tokens) + self.positions(torch.arange(length))
        for layer_index, qkv_layer in enumerate(self.qkv_layers):
            q, k, v = (
                t.view(batch, length, 4, 8).transpose(1, 2)
                for t in qkv_layer(self.attention_norm(x)).split(32, 2)
            )
            if layer_index:
                heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            else:
                scores = (q @ k.transpose(-2, -1)).masked_fill(self.causal[:length, :length] == 0, -torch.inf)
                heads = scores.softmax(-1) @ v
            x = x + heads.transpose(1, 2).reshape(batch, length, 32)
            x = x + self.feed_forward(self.norm(x))
        return self.norm(x) @ self.embedding.weight.T


class Iterate(nn.Module):
    """An If and a Loop that depend on the data, after an LSTM."""

    def __init__(self):
        super().__init__()
        self.lstm, self.step = nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 8)

    def forward(self, x):
        x = self.lstm(x)[0]
        trip_count = x.abs().sum().clamp(2.5, 4.5).long()
        _, x = torch.while_loop(
            lambda iteration, _: iteration < trip_count,
            lambda iteration, state: (iteration + 1, self.step(state).tanh()),
            (torch.tensor(0), x.contiguous()),
        )
        return torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: -x, (x,)).relu()


def export_module(module_type, shape, dynamo, path, opset=None, half=False):
    """Export `module_type()` to `path` with a symbolic batch size, which the returned options bind to 3."""
    torch.manual_seed(0)
    module = module_type()
    sample = torch.randint(100, shape) if module_type is Gpt else torch.randn(shape)
    module(sample)  # updates BatchNorm's running statistics
    module.eval()
    if half:
        module, sample = module.half(), sample if module_type is Gpt else sample.half()
    size_options = (
        {"dynamic_shapes": [{0: "batch"}]} if dynamo else {"dynamic_axes": {"input:0": {0: "batch"}}}
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = {"dynamo": dynamo, "opset_version": opset, "verbose": False}
        torch.onnx.export(module, (sample,), path, input_names=["input:0"], **options, **size_options)
    model = onnx.load(path, load_external_data=False)
    onnx.helper.set_model_props(model, {"labels": "cat,dog"})
    onnx.save(model, path)
    return path, {"dims": {"batch": 3}}, None


def quantize_unet(quantization_format, path):
    from onnxruntime import quantization

    float_path = export_module(UNet, (2, 3, 22, 26), False, path.with_suffix(".plain"))[0]
    samples = iter([{"input:0": np.random.default_rng(0).standard_normal((2, 3, 22, 26), np.float32)}])
    reader = type("Reader", (), {"get_next": lambda _: next(samples, None)})()
    quantization.quantize_static(
        float_path, path, reader, quantization.QuantFormat[quantization_format], per_channel=True
    )
    return path, {"dims": {"batch": 3}}, None


def download_minilm(name, _):
    path = download_model("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")
    return path, {"dims": {"batch_size": 2, "sequence_length": 19}}, None


def download_piper_voice(_):
    path = download_model("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    phonemes = np.random.default_rng(0).integers(3, 60, (1, 21))
    # With its two noise scales at 0, the model is deterministic.
    inputs = {"input": phonemes, "input_lengths": np.array([21]), "scales": np.array([0, 1, 0], np.float32)}
    return path, {"shapes": {name: array.shape for name, array in inputs.items()}}, inputs


_INPUT_SHAPES = {
    UNet: (2, 3, 22, 26),
    Detector: (2, 3, 24, 32),
    VisionTransformer: (2, 3, 32, 32),
    Gpt: (2, 11),
}
MODELS = {
    **{
        f"{module_type.__name__} {exporter}": partial(
            export_module, module_type, shape, exporter.startswith("dynamo"), **options
        )
        for module_type, shape in _INPUT_SHAPES.items()
        for exporter, options in {
            "torchscript": {},
            "torchscript opset 14": {"opset": 14},
            "dynamo": {},
            "dynamo opset 23": {"opset": 23},
        }.items()
    },
    "UNet torchscript opset 11": partial(export_module, UNet, _INPUT_SHAPES[UNet], False, opset=11),
    "UNet dynamo float16": partial(export_module, UNet, _INPUT_SHAPES[UNet], True, half=True),
    "Gpt dynamo float16": partial(export_module, Gpt, _INPUT_SHAPES[Gpt], True, half=True),
    "Iterate dynamo": partial(export_module, Iterate, (2, 5, 8), True),
    "UNet quantised QDQ": partial(quantize_unet, "QDQ"),
    "UNet quantised QOperator": partial(quantize_unet, "QOperator"),
    "MiniLM": partial(download_minilm, "model"),
    "MiniLM quantised": partial(download_minilm, "model_quantized"),
    "Piper voice": download_piper_voice,
}


def _read_metadata(path):
    model = onnx.load(path, load_external_data=False)
    names = [[value.name for value in values] for values in (model.graph.input, model.graph.output)]
    return names, list(model.metadata_props), model.producer_name, model.producer_version, model.doc_string


def check_exported_model(name, directory):
    """Export, load, draw, optimize and save `MODELS[name]` in `directory`.

    Return the graph, the optimized graph, the verification, and the errors of the compiled program and the saved
    model against onnxruntime."""
    path, size_options, inputs = MODELS[name](directory / "model.onnx")
    graph = wb.load(path, **size_options)
    result = wb.optimize(graph, budget=0)
    for subject in (graph, result):
        ElementTree.fromstring(subject._repr_svg_())
    wb.save(result.graph, saved := directory / "saved.onnx")
    assert _read_metadata(saved) == _read_metadata(path)
    onnx.checker.check_model(saved)
    inputs, program = inputs or wb.sample_inputs(graph), wb.compile(result.graph)
    expected = run_onnxruntime(path, inputs)
    errors = [
        max(compare_arrays(output, array, actual[output]).error for output, array in expected.items())
        for actual in (program(inputs), run_onnxruntime(saved, inputs))
    ]
    return graph, result.graph, wb.verify(graph, program, inputs), errors
