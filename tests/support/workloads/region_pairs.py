"""Random pairs of data-movement operators as regions, and an oracle for their fusion.

The oracle enumerates elements, so it shares no code with the stride arithmetic that it checks."""

import math
import random

import numpy as np

from workbench.regions import Region

AXIS_SIZES = (1, 2, 3, 4, 4, 5, 6, 8, 12, 16)
OPERATOR_WEIGHTS = {"transpose": 4, "slice": 3, "step": 1, "pad": 1, "concat": 1, "broadcast": 1, "flip": 1}


def make_placeholder_array(shape):
    """Return a contiguous array of `shape` that has no storage. Take views of it, and never access its elements."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return np.lib.stride_tricks.as_strided(np.empty(1, np.int8), shape, strides)


def make_random_operator(rng, shape, axis_sizes):
    """Return the region of a random operator on a tensor of `shape`, and the shape of its output."""
    (kind,) = rng.choices(list(OPERATOR_WEIGHTS), list(OPERATOR_WEIGHTS.values()))
    source = make_placeholder_array(shape)
    axis = rng.randrange(3)
    window = [slice(None)] * 3
    pads = [(0, 0)] * 3
    if kind == "transpose":
        source = source.transpose(rng.sample(range(3), 3))
    elif kind == "slice":
        for sliced_axis in rng.sample(range(3), rng.randint(1, 2)):
            start = rng.randrange(shape[sliced_axis])
            window[sliced_axis] = slice(start, rng.randint(start + 1, shape[sliced_axis]))
    elif kind == "step":
        window[axis] = slice(rng.randrange(min(2, shape[axis])), None, rng.randint(2, 3))
    elif kind == "pad":
        pads = [(rng.randint(0, 2), rng.randint(0, 2)) for _ in shape]
    elif kind == "concat":
        pads[axis] = rng.choice([(0, rng.choice(axis_sizes)), (rng.choice(axis_sizes), 0)])
    elif kind == "broadcast":
        broadcast_shape = list(shape)
        broadcast_shape[axis] = rng.choice(axis_sizes[1:])
        source = np.broadcast_to(source[(slice(None),) * axis + (slice(1),)], broadcast_shape)
    else:
        window[axis] = slice(None, None, -1)
    source = source[tuple(window)]
    output = make_placeholder_array([size + sum(pad) for size, pad in zip(source.shape, pads)])
    interior = tuple(slice(before, before + size) for size, (before, _) in zip(source.shape, pads))
    return Region.from_views(source, output[interior]), output.shape


def make_random_reshape(rng, shape):
    """Return a random shape of rank 3 with as many elements as `shape`."""
    remaining, sizes = math.prod(shape), []
    for _ in range(2):
        divisors = [size for size in range(1, math.isqrt(remaining) + 1) if remaining % size == 0]
        sizes.append(rng.choice(sorted({*divisors, *(remaining // size for size in divisors)})))
        remaining //= sizes[-1]
    return rng.sample([*sizes, remaining], 3)


def generate_random_pairs(count, axis_sizes=AXIS_SIZES, seed=0):
    """Yield `count` pairs of operators on rank-3 tensors, with a reshape between the two in 40% of them."""
    rng = random.Random(seed)
    for _ in range(count):
        first, shape = make_random_operator(rng, rng.choices(axis_sizes, k=3), axis_sizes)
        if rng.random() < 0.4:
            shape = make_random_reshape(rng, shape)
        yield first, make_random_operator(rng, shape, axis_sizes)[0]


def build_address_map(regions):
    """Return `{destination address: source address}` for `regions`, which share their buffers."""
    address_map = {}
    for region in regions:
        index = np.indices(region.size).reshape(len(region.size), region.count)
        src, dst = (view.offset + np.array(view.strides, int) @ index for view in (region.src, region.dst))
        address_map.update(zip(dst.tolist(), src.tolist()))
    return address_map


def compose_address_maps(*chain):
    """Return the address map of running each list of regions in `chain` on the output of the previous one."""
    composed = build_address_map(chain[0])
    for regions in chain[1:]:
        composed = {dst: composed[src] for dst, src in build_address_map(regions).items() if src in composed}
    return composed


def is_one_region(address_map):
    """Whether one loop nest that writes in address order performs exactly the copies in `address_map`."""
    points = np.array(sorted(address_map.items()))
    while len(points) > 1:
        strides = np.diff(points, axis=0)
        breaks = np.flatnonzero((strides != strides[0]).any(axis=1))
        run_length = breaks[0] + 1 if len(breaks) else len(points)
        if len(points) % run_length:
            return False
        if (np.diff(points.reshape(-1, run_length, 2), axis=1) != strides[0]).any():
            return False
        points = points[::run_length]
    return True
