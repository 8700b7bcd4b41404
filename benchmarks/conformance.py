"""Runs ONNX's operator cases through `load`, `optimize`, `run` and `save`, and checks their expected outputs.

The models that come with onnx and onnxruntime are cases too. A saved file must be as valid as its source.
With --opset, each case of a single node is rewritten for those opsets, and onnxruntime gives the expected outputs.

Usage: python benchmarks/conformance.py [--constants shapes|none|all] [--opset N,N,...] [PATTERN]"""

import argparse
import re
import sys
from collections import Counter
from itertools import product
from pathlib import Path
from types import SimpleNamespace

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import onnx
import onnxruntime

from tests.support.conformance import check_case, collect_cases


def load_bundled_cases():
    """Yield the model files of both packages, with their stored inputs or else random ones."""
    generator = np.random.default_rng(0)
    for package in (onnx, onnxruntime):
        for path in sorted(Path(package.__file__).parent.rglob("*.onnx")):
            model = onnx.load(path)
            initializers = {tensor.name for tensor in model.graph.initializer}
            inputs = []
            for index, value in enumerate(v for v in model.graph.input if v.name not in initializers):
                input_path, tensor_type = (
                    path.parent / f"test_data_set_0/input_{index}.pb",
                    value.type.tensor_type,
                )
                shape = [axis.dim_value or 1 for axis in tensor_type.shape.dim]
                inputs.append(
                    onnx.load_tensor(input_path)
                    if input_path.exists()
                    else generator.random(shape, "float32")
                )
            name = f"bundled_{path.parent.name}_{path.stem}"
            yield SimpleNamespace(name=name, model=model, data_sets=[(inputs, None)], rtol=1e-3, atol=1e-5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--constants", choices=["shapes", "none", "all"], default="shapes")
    parser.add_argument("--opset", type=lambda text: list(map(int, text.split(","))), default=[None])
    options = parser.parse_args()
    outcome_counts = Counter()
    cases = [
        case for case in (*collect_cases(), *load_bundled_cases()) if re.search(options.pattern, case.name)
    ]
    for case, opset in product(cases, options.opset):
        is_counted, outcome, detail = check_case(case, options.constants, opset)
        outcome_counts["counted" if is_counted else "others", outcome] += 1
        if detail:
            name = f"{case.name} in opset {opset}" if opset else case.name
            print(
                f"{'*' if is_counted else ' '} {outcome}: {name}: {' '.join(detail.split())[:200]}",
                flush=True,
            )
    print(f"onnx {onnx.__version__}, onnxruntime {onnxruntime.__version__}")
    for (group, outcome), count in sorted(outcome_counts.items()):
        print(f"{group:8} {outcome:38} {count:5}")
    return any(
        outcome in ("wrong", "crashed", "saved invalid", "refused, though onnxruntime runs it")
        for _, outcome in outcome_counts
    )


if __name__ == "__main__":
    sys.exit(main())
