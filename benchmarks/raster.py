"""Times data-movement chains fused into one Raster, against onnxruntime and a plain copy of the result."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from peers import prepare_onnxruntime

import workbench as wb

SPATIAL_PADS, TO_CHANNELS_LAST = (0, 0, 1, 1, 0, 0, 1, 1), (0, 2, 3, 1)
CHAINS = {
    "pad, transpose, slice": (
        (8, 64, 112, 112),
        lambda b, x: b.slice(
            b.transpose(b.pad(x, SPATIAL_PADS), TO_CHANNELS_LAST), (0, 0), (112, 112), (1, 2)
        ),
    ),
    "channel shuffle": (
        (4, 116, 28, 28),
        lambda b, x: b.reshape(b.transpose(b.reshape(x, (4, 2, 58, 28, 28)), (0, 2, 1, 3, 4)), x.shape),
    ),
    "windows of 7×7": (
        (4, 56, 56, 96),
        lambda b, x: b.reshape(
            b.transpose(b.reshape(x, (4, 8, 7, 8, 7, 96)), (0, 1, 3, 2, 4, 5)), (-1, 49, 96)
        ),
    ),
    "depth to space, pad": (
        (1, 48, 135, 240),
        lambda b, x: b.pad(b.depth_to_space(x, blocksize=4), SPATIAL_PADS),
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="for timing each chain")
    args = parser.parse_args()
    print("| chain | input | kernels | workbench, ms | speed-up on onnxruntime | time against a copy |")
    print("|---|---|---|---|---|---|")
    for name, (shape, chain) in CHAINS.items():
        b = wb.GraphBuilder()
        graph = b.build(y=chain(b, b.input("x", shape)))
        program, inputs = wb.compile(wb.optimize(graph).graph, threads=2), wb.sample_inputs(graph)
        with tempfile.TemporaryDirectory() as directory:
            wb.save(graph, path := Path(directory) / "model.onnx")
            run_onnxruntime, expected = prepare_onnxruntime(path, 2, inputs)
        result = program(inputs)["y"]
        np.testing.assert_array_equal(result, expected["y"])
        copy = partial(np.copyto, np.empty_like(result), result)
        times = wb.benchmark(
            {"onnxruntime": run_onnxruntime, "ours": program, "copy": copy}, inputs, seconds=args.seconds
        )
        seconds = times["ours"].median
        figures = f"{seconds * 1e3:.2f} | {times.speedup('ours'):.1f}x | {seconds / times['copy'].median:.2f}"
        print(f"| {name} | {shape} | {len(program.kernels)} | {figures} |")


if __name__ == "__main__":
    main()
