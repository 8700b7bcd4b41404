"""Mutation testing of `verify`: the fraction of mutants that it rejects, and its false alarms.

    python benchmarks/mutation.py --count 500           # mutants 0 to 499 of seed 0
    python benchmarks/mutation.py --start 200 --count 300   # resumes that run
    python benchmarks/mutation.py --rewrites            # correct rewrites, which must all pass

A mutant is excluded only if it cannot change an output, which onnxruntime decides and not `verify`."""

import argparse
import sys
from functools import cache, partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import workbench as wb
from tests.support.mutation import MUTATORS, run_mutants, run_rewrites
from tests.support.workloads import networks

EXAMPLES = wb.examples
NETWORKS = {
    "residual_block": EXAMPLES.residual_block,
    "masked_where": EXAMPLES.masked_where,
    "resnet18": partial(EXAMPLES.resnet18, size=64),
    "resnet50": partial(EXAMPLES.resnet50, size=64),
    "squeezenet": partial(EXAMPLES.squeezenet, size=64),
    "shufflenet": partial(EXAMPLES.shufflenet, size=64),
    "mobilenet": partial(EXAMPLES.mobilenet, size=64),
    "dcgan": EXAMPLES.dcgan,
    "transformer": partial(EXAMPLES.transformer, length=16),
    "minilm": lambda: wb.load(
        networks.download_minilm(), dims=networks.MINILM_DIMS | {"sequence_length": 16}
    ),
}


@cache
def load_network(name):
    return NETWORKS[name]()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--start", type=int, default=0, help="the index of the first mutant")
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--optimize", action="store_true", help="optimise each mutant before the check")
    parser.add_argument("--rewrites", action="store_true", help="check correct rewrites instead")
    options = parser.parse_args()
    graphs = {name: load_network(name) for name in options.networks}
    if options.rewrites:
        print(dict(run_rewrites(graphs)))
        return
    indices = range(options.start, options.start + options.count)
    counts = run_mutants(graphs, options.seed, indices, options.optimize)
    for kind in MUTATORS:
        print(
            f"{kind}:",
            {
                outcome: counts[kind, outcome]
                for outcome in ("mismatch", "inconclusive", "missed", "excluded")
            },
        )
    rejected_count = options.count - sum(counts[kind, "missed"] for kind in MUTATORS)
    print(f"Rejected {rejected_count} of {options.count} mutants ({rejected_count / options.count:.1%}).")


if __name__ == "__main__":
    main()
