"""Random operator shapes from the families that real networks use, so that the compiler cannot overfit to them."""

import random
from functools import partial

import workbench as wb
from tests.support.workloads.operator_cases import build_conv, build_conv_transpose, make_weights

# Both lists hold (channels, image size).
STAGE_SHAPES = [
    (24, 112),
    (32, 112),
    (64, 56),
    (96, 56),
    (128, 28),
    (192, 28),
    (256, 14),
    (384, 14),
    (512, 7),
    (960, 7),
]
IRREGULAR_SHAPES = [
    (32, 149),
    (80, 73),
    (48, 35),
    (96, 35),
    (128, 17),
    (160, 17),
    (64, 27),
    (256, 13),
    (320, 8),
    (58, 38),
]


def build_matmul(m, k, n):
    b = wb.GraphBuilder()
    return b.build(y=b.matmul(b.input("x", (m, k)), make_weights(k, n, fan_in=k)))


def build_attention_scores(heads, length, depth):
    b = wb.GraphBuilder()
    return b.build(y=b.matmul(b.input("q", (heads, length, depth)), b.input("k", (heads, depth, length))))


def build_masking(batch, heads, length, softmax):
    b = wb.GraphBuilder()
    mask, x = (
        b.input("mask", (batch, 1, length, length), "bool"),
        b.input("x", (batch, heads, length, length)),
    )
    masked = b.where(mask, x, -1e4)
    return b.build(y=b.softmax(masked) if softmax else masked)


def build_channel_shuffle(batch, groups, channels, image):
    b = wb.GraphBuilder()
    x = b.input("x", (batch, channels // groups * groups, image, image))
    grouped = b.reshape(x, (batch, groups, -1, image, image))
    return b.build(y=b.reshape(b.transpose(grouped, (0, 2, 1, 3, 4)), x.shape))


def _sample_families(choose):
    (c, size), (irregular_channels, irregular_size), k = (
        choose(STAGE_SHAPES),
        choose(IRREGULAR_SHAPES),
        choose([3, 3, 5]),
    )
    deep_channels, deep_size = choose(STAGE_SHAPES[2:])
    return {
        "strided": partial(
            build_conv,
            *choose(
                [
                    (c, 2 * c, size, (3, 3)),
                    (c, 2 * c, size, (1, 1)),
                    (3, 64, 224, (7, 7)),
                    (3, 32, 224, (3, 3)),
                ]
            ),
            strides=2,
        ),
        "dilated": partial(
            build_conv,
            *choose([(64, 64, 64), (128, 128, 33), (256, 256, 28), (512, 256, 19)]),
            (3, 3),
            dilations=choose([2, 4, 6]),
        ),
        "grouped": partial(
            build_conv,
            deep_channels,
            deep_channels,
            deep_size,
            choose([(1, 1), (3, 3)]),
            group=choose([2, 4, 8, 32]),
        ),
        "depthwise": partial(
            build_conv,
            deep_channels,
            deep_channels,
            deep_size,
            (choose([3, 5, 7]),) * 2,
            group=deep_channels,
            strides=choose([1, 1, 2]),
        ),
        "few filters": partial(
            build_conv,
            choose([16, 32, 64]),
            choose([1, 2, 3, 4]),
            choose([64, 96, 128, 160]),
            (choose([1, 3, 5, 7]),) * 2,
        ),
        "odd sizes": partial(
            build_conv,
            irregular_channels,
            choose([48, 96, 100, 192]),
            irregular_size,
            choose([(1, 1), (k, k), (1, 7), (3, 1)]),
        ),
        "batch": partial(
            build_conv, deep_channels, deep_channels, deep_size, choose([(1, 1), (3, 3)]), choose([2, 4, 8])
        ),
        "transposed": partial(
            build_conv_transpose,
            *choose([(256, 128, 8), (128, 64, 16), (64, 32, 56), (64, 3, 32)]),
            **choose([{"kernel": 4, "pads": 1}, {"kernel": 2}]),
            strides=2,
        ),
        "skinny matmul": partial(
            build_matmul,
            choose([1, 2, 4, 8, 32]),
            *choose([(768, 3072), (2048, 1000), (512, 512), (1024, 4096)]),
        ),
        "narrow matmul": partial(
            build_matmul, choose([197, 1024, 3136]), choose([96, 384, 768]), choose([2, 10, 32, 96])
        ),
        "attention scores": partial(
            build_attention_scores, choose([6, 12]), choose([77, 128, 197, 384]), choose([32, 64])
        ),
        "mask": partial(
            build_masking, choose([1, 4]), choose([8, 12]), choose([77, 128, 384]), choose([False, True])
        ),
        "channel shuffle": partial(
            build_channel_shuffle,
            choose([1, 8]),
            choose([2, 3, 4]),
            *choose([(116, 28), (232, 14), (464, 7)]),
        ),
    }


def generate_operator_cases(seed, count_per_family=2):
    """Return graph factories by name, `count_per_family` from every family."""
    choose, cases = random.Random(seed).choice, {}
    for _ in range(count_per_family):
        for family, case in _sample_families(choose).items():
            arguments = [*map(str, case.args), *(f"{key}={value}" for key, value in case.keywords.items())]
            cases[f"{family}: {', '.join(arguments)}"] = case
    return cases
