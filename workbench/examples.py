"""Well-known networks with seeded random weights, so that no download is needed.

The weights are scaled to keep activations near 1. The networks predict nothing, but every layer affects the output."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from workbench.expr.scalar import Array
from workbench.graph.builder import GraphBuilder
from workbench.graph.ir import Graph, Tensor

__all__ = [
    "EXAMPLES",
    "dcgan",
    "masked_where",
    "mobilenet",
    "residual_block",
    "resnet18",
    "resnet50",
    "shufflenet",
    "squeezenet",
    "transformer",
]


class _LayerBuilder(GraphBuilder):
    """A builder whose layer methods generate random weights."""

    def __init__(self, name: str, seed: int) -> None:
        super().__init__(name)
        self.rng = np.random.default_rng(seed)

    def add_weights(self, name: str, shape: Sequence[int], stddev: float, mean: float = 0) -> Tensor:
        values: Array = self.rng.standard_normal(shape, np.float32) * np.float32(stddev)
        return self.constant(values + np.float32(mean), name)

    def add_conv(
        self, x: Tensor, name: str, filters: int, size: int, stride: int = 1, group: int = 1, **attrs: Any
    ) -> Any:
        channels = x.operand.shape[1] // group
        weights = self.add_weights(
            f"{name}.weight", (filters, channels, size, size), (1.5 / channels / size**2) ** 0.5
        )
        bias = self.add_weights(f"{name}.bias", [filters], 0.1) if attrs.pop("bias", False) else None
        return self.conv(
            x, weights, bias, strides=stride, group=group, name=name, **{"pads": size // 2, **attrs}
        )

    def add_batch_norm(self, x: Tensor, name: str, gain: float = 1) -> Any:
        channels = [x.operand.shape[1]]
        distributions = {"scale": (0.1 * gain, gain), "shift": (0.1, 0), "mean": (0.1, 0)}
        vectors = [
            self.add_weights(f"{name}.{key}", channels, *distribution)
            for key, distribution in distributions.items()
        ]
        variance = self.constant(self.rng.uniform(0.7, 1.3, channels).astype(np.float32), f"{name}.var")
        return self.batch_normalization(x, *vectors, variance, name=name)

    def add_conv_bn(self, x: Tensor, name: str, *conv_args: int, gain: float = 1) -> Any:
        """Add a convolution and a batch normalization. `conv_args` is (filters, size, stride, group)."""
        return self.add_batch_norm(self.add_conv(x, f"{name}.conv", *conv_args), f"{name}.norm", gain)

    def add_dense(self, x: Tensor, name: str, width: int) -> Any:
        in_features = x.operand.shape[-1]
        weights = self.add_weights(f"{name}.weight", (in_features, width), in_features**-0.5)
        product = self.matmul(x, weights, name=name)
        return self.add(product, self.add_weights(f"{name}.bias", [width], 0.1))

    def build_classifier(self, x: Tensor, classes: int = 1000) -> Graph:
        return self.build(
            logits=self.add_dense(self.flatten(self.global_average_pool(x)), "classifier", classes)
        )


def residual_block(channels: int = 16, size: int = 32, seed: int = 0) -> Graph:
    """One ResNet block as an exporter might emit it, with a match for each of `optimize`'s rules."""
    b = _LayerBuilder("residual_block", seed)
    x = b.input("x", (1, channels, size, size))
    y = b.add_conv(b.pad(x, (0, 0, 1, 1, 0, 0, 1, 1)), "conv1", channels, 3, pads=0)
    y = b.relu(b.add_batch_norm(y, "norm1"))
    y = b.add_conv(b.dropout(y), "conv2", channels, 3)
    y = b.mul(y, b.reshape(b.add_weights("gain", [channels], 0.1, 1), (channels, 1, 1)), name="scale")
    y = b.add(y, b.add_weights("offset", (channels, 1, 1), 0.1), name="shift")
    b.reduce_max(y, name="unused")
    y = b.add(y, b.tanh(x), name="residual")
    return b.build(y=b.mul(y, b.tanh(x), name="gate"))


def masked_where(batch: int = 2, heads: int = 2, length: int = 3) -> Graph:
    """Where with three different broadcasts, as an attention mask is applied."""
    b = GraphBuilder("masked_where")
    condition = b.input("condition", (batch, 1, length, length), "bool")
    x, y = b.input("x", (batch, heads, length, length)), b.input("y", (1, heads, 1, length))
    return b.build(out=b.where(condition, x, y))


def _build_resnet(
    name: str, depths: Sequence[int], bottleneck: bool, batch: int, size: int, seed: int
) -> Graph:
    b = _LayerBuilder(name, seed)
    x = b.relu(b.add_conv_bn(b.input("x", (batch, 3, size, size)), "stem", 64, 7, 2))
    x = b.max_pool(x, kernel_shape=3, strides=2, pads=1)
    for level, depth in enumerate(depths):
        width = 64 << level
        for index in range(depth):
            block, stride = f"layer{level + 1}.{index}", 2 if level and not index else 1
            conv_args = [(width, 3, stride), (width, 3, 1)]
            if bottleneck:
                conv_args = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            y = x
            for step, args in enumerate(conv_args[:-1]):
                y = b.relu(b.add_conv_bn(y, f"{block}.{step}", *args))
            y = b.add_conv_bn(y, f"{block}.{len(conv_args) - 1}", *conv_args[-1], gain=0.4)
            if x.shape != y.shape:
                x = b.add_conv_bn(x, f"{block}.shortcut", y.shape[1], 1, stride)
            x = b.relu(b.add(y, x))
    return b.build_classifier(x)


def resnet18(batch: int = 1, size: int = 224, seed: int = 0) -> Graph:
    return _build_resnet("resnet18", (2, 2, 2, 2), False, batch, size, seed)


def resnet50(batch: int = 1, size: int = 224, seed: int = 0) -> Graph:
    return _build_resnet("resnet50", (3, 4, 6, 3), True, batch, size, seed)


def squeezenet(batch: int = 1, size: int = 224, seed: int = 0) -> Graph:
    """SqueezeNet 1.1."""
    b = _LayerBuilder("squeezenet", seed)
    x = b.relu(b.add_conv(b.input("x", (batch, 3, size, size)), "stem", 64, 3, 2, pads=0, bias=True))
    for index, width in enumerate((16, 16, 32, 32, 48, 48, 64, 64)):
        if index in (0, 2, 4):
            x = b.max_pool(x, kernel_shape=3, strides=2)
        fire = f"fire{index + 2}"
        x = b.relu(b.add_conv(x, f"{fire}.squeeze", width, 1, bias=True))
        x = b.concat(
            [b.relu(b.add_conv(x, f"{fire}.expand{k}", 4 * width, k, bias=True)) for k in (1, 3)], axis=1
        )
    x = b.relu(b.add_conv(b.dropout(x), "classifier", 1000, 1, bias=True))
    return b.build(logits=b.flatten(b.global_average_pool(x)))


def shufflenet(batch: int = 1, size: int = 224, seed: int = 0) -> Graph:
    """ShuffleNet v1 with four groups."""
    b, groups = _LayerBuilder("shufflenet", seed), 4
    x = b.relu(b.add_conv_bn(b.input("x", (batch, 3, size, size)), "stem", 24, 3, 2))
    x = b.max_pool(x, kernel_shape=3, strides=2, pads=1)
    for level, (depth, width) in enumerate(((4, 272), (8, 544), (4, 1088))):
        for index in range(depth):
            block, bottleneck_width = f"stage{level + 2}.{index}", width // 4
            y = b.relu(
                b.add_conv_bn(x, f"{block}.squeeze", bottleneck_width, 1, 1, groups if level or index else 1)
            )
            split = b.reshape(y, (batch, groups, -1, *y.shape[2:]))
            y = b.reshape(b.transpose(split, (0, 2, 1, 3, 4)), y.shape)
            y = b.add_conv_bn(
                y, f"{block}.depthwise", bottleneck_width, 3, 1 if index else 2, bottleneck_width
            )
            y = b.add_conv_bn(
                y, f"{block}.expand", width if index else width - x.shape[1], 1, 1, groups, gain=0.4
            )
            if not index:
                x = b.relu(b.concat(b.average_pool(x, kernel_shape=3, strides=2, pads=1), y, axis=1))
            else:
                x = b.relu(b.add(x, y))
    return b.build_classifier(x)


def mobilenet(batch: int = 1, size: int = 224, seed: int = 0) -> Graph:
    """MobileNet v2."""
    b = _LayerBuilder("mobilenet", seed)
    x = b.clip(b.add_conv_bn(b.input("x", (batch, 3, size, size)), "stem", 32, 3, 2), 0, 6)
    levels = ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
    for level, (width, depth, stride) in enumerate(levels):
        for index in range(depth):
            block = f"block{level}.{index}"
            y = b.clip(b.add_conv_bn(x, f"{block}.expand", 6 * x.shape[1], 1), 0, 6) if level else x
            y = b.clip(
                b.add_conv_bn(y, f"{block}.depthwise", y.shape[1], 3, 1 if index else stride, y.shape[1]),
                0,
                6,
            )
            y = b.add_conv_bn(y, f"{block}.project", width, 1, gain=0.7)
            x = b.add(x, y) if index else y
    return b.build_classifier(b.clip(b.add_conv_bn(x, "head", 1280, 1), 0, 6))


def dcgan(batch: int = 1, seed: int = 0) -> Graph:
    """DCGAN's generator: a latent vector of 100 values to a 64×64 RGB image."""
    b = _LayerBuilder("dcgan", seed)
    x = b.input("z", (batch, 100, 1, 1))
    for index, (channels, filters) in enumerate(pairwise((100, 512, 256, 128, 64, 3))):
        weights = b.add_weights(
            f"up{index}.weight", (channels, filters, 4, 4), ((0.4 if index else 1) / channels) ** 0.5
        )
        x = b.conv_transpose(x, weights, strides=2 if index else 1, pads=min(index, 1), name=f"up{index}")
        if filters > 3:
            x = b.relu(b.add_batch_norm(x, f"norm{index}"))
    return b.build(image=b.tanh(x))


def transformer(
    batch: int = 1, length: int = 128, width: int = 384, heads: int = 12, layers: int = 6, seed: int = 0
) -> Graph:
    """A BERT-style encoder over embedded tokens. The default sizes are MiniLM's."""
    b = _LayerBuilder("transformer", seed)
    x, mask = b.input("x", (batch, length, width)), b.input("mask", (batch, 1, 1, length), "bool")

    def project_heads(name: str, perm: Sequence[int]) -> Any:
        return b.transpose(b.reshape(b.add_dense(x, name, width), (batch, length, heads, -1)), perm)

    def add_residual_norm(y: Tensor, name: str) -> Any:
        scale, shift = (
            b.add_weights(f"{name}.scale", [width], 0.1, 1),
            b.add_weights(f"{name}.shift", [width], 0.1),
        )
        return b.layer_normalization(b.add(x, y), scale, shift, name=name)

    for layer in (f"layer{index}" for index in range(layers)):
        scores = b.matmul(
            project_heads(f"{layer}.query", (0, 2, 1, 3)), project_heads(f"{layer}.key", (0, 2, 3, 1))
        )
        attention = b.softmax(b.where(mask, b.mul(scores, (width / heads) ** -0.5), -1e9))
        context = b.transpose(
            b.matmul(attention, project_heads(f"{layer}.value", (0, 2, 1, 3))), (0, 2, 1, 3)
        )
        x = add_residual_norm(
            b.add_dense(b.reshape(context, x.shape), f"{layer}.out", width), f"{layer}.norm1"
        )
        x = add_residual_norm(
            b.add_dense(b.gelu(b.add_dense(x, f"{layer}.up", 4 * width)), f"{layer}.down", width),
            f"{layer}.norm2",
        )
    return b.build(hidden=x)


EXAMPLES: dict[str, Callable[[], Graph]] = {name: globals()[name] for name in __all__[1:]}
