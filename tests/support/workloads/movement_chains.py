"""Chains of operators that only move data."""

import numpy as np

import workbench as wb


def build_chain(function, shape=(2, 8, 6, 4)):
    b = wb.GraphBuilder()
    return b.build(function(b, b.input("x", shape)))


SPATIAL_PADS = (0, 0, 1, 1, 0, 0, 1, 1)
TO_CHANNELS_LAST = (0, 2, 3, 1)
CHAINS = {
    "pad, transpose, slice": lambda b, x: b.slice(
        b.transpose(b.pad(x, SPATIAL_PADS, -np.inf), TO_CHANNELS_LAST), (0, 2), (5, 7), (1, 3)
    ),
    "pad, transpose, flatten": lambda b, x: b.flatten(b.transpose(b.pad(x, SPATIAL_PADS), TO_CHANNELS_LAST)),
    "channel shuffle": lambda b, x: b.reshape(
        b.transpose(b.reshape(x, (2, 2, 4, 6, 4)), (0, 2, 1, 3, 4)), x.shape
    ),
    "two slices": lambda b, x: b.slice(b.slice(x, 1, 7, 1), -1, -99, -3, -2),
    "concat, transpose": lambda b, x: b.transpose(
        b.concat(x, b.input("z", (2, 3, 6, 4)), axis=1), TO_CHANNELS_LAST
    ),
    "split, swap": lambda b, x: b.concat(b.split(x, (3, 5), axis=1)[::-1], axis=1),
    "focus": lambda b, x: b.concat(
        [b.slice(x, (i, j), (99, 99), (2, 3), (2, 2)) for i in (0, 1) for j in (0, 1)], axis=1
    ),
    "expand, tile": lambda b, x: b.tile(b.expand(b.slice(x, 0, 1, 1), (2, 3, 6, 4)), (1, 2, 1, 2)),
    "depth to space, pad": lambda b, x: b.pad(b.depth_to_space(x, blocksize=2), SPATIAL_PADS),
    "transpose, space to depth": lambda b, x: b.space_to_depth(b.transpose(x, TO_CHANNELS_LAST), blocksize=2),
    "mirror, transpose": lambda b, x: b.transpose(b.pad(x, SPATIAL_PADS, mode="reflect"), TO_CHANNELS_LAST),
    "two stacks": lambda b, x: b.stack([t := b.stack([x, x], axis=1), t], axis=3),
    "pad one axis, concat": lambda b, x: b.concat(b.pad(x, (0, 0, 1, 0, 0, 0, 2, 0)), x, axis=2),
}
