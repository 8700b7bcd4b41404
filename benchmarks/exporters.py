"""Loads, draws, optimizes, verifies and saves models from real exporters. The outputs before and after saving are
compared with onnxruntime on the original file.

Usage: python benchmarks/exporters.py [PATTERN]"""

import re
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.workloads.exported_models import MODELS, check_exported_model


def main(pattern=""):
    print(
        "| model | nodes | optimised | of them opaque | error, generated | error, saved | verify | seconds |"
    )
    for name in (name for name in MODELS if re.search(pattern, name)):
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as directory:
            graph, optimized, verification, errors = check_exported_model(name, Path(directory))
        values = [len(graph.nodes), len(optimized.nodes), sum(node.is_opaque for node in optimized.nodes)]
        values += [*(f"{error:.0e}" for error in errors), verification, round(time.perf_counter() - start)]
        print(f"| {name} | {' | '.join(map(str, values))} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
