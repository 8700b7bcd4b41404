"""`workbench tune`: times GEMMs on this machine, and saves the decision trees fitted to the timings."""

import argparse
from pathlib import Path

import workbench as wb
from workbench.cli.arguments import add_threads_argument
from workbench.cli.output import check_output_path, print_line
from workbench.support.errors import WorkbenchError

HELP = "Time GEMMs on this machine, and write decision trees that choose their tiles."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, metavar="OUT", help="the default is like ./avx2.mlgo")
    parser.add_argument("--seconds", type=float, help="the time limit; the default is 3 minutes")
    parser.add_argument(
        "--store", type=Path, metavar="FILE", help="keep timings here, not in the cache directory"
    )
    parser.add_argument("--right-operand", default="auto", metavar="KIND", help="auto, constant or input")
    parser.add_argument("--backend", default="cpu", help="cpu (the default) or cuda")
    add_threads_argument(parser)


def run_command(options: argparse.Namespace) -> None:
    from workbench.measure.tune import DEFAULT_SECONDS, default_store
    from workbench.schedule.machine import host

    target_name = host().name if options.backend == "cpu" else options.backend
    store, output = options.store or default_store(), options.output or Path(f"{target_name}.mlgo")
    if options.output is None and output.exists():
        raise WorkbenchError(f"{output} already exists. Pass -o {output} to replace it, or another name.")
    check_output_path("-o", output, {store: "the store of timings"})
    print_line(f"Timings are kept in {store}. If interrupted, run this again to resume.")
    seconds = DEFAULT_SECONDS if options.seconds is None else options.seconds
    tuning = wb.tune(
        threads=options.threads,
        store=store,
        seconds=seconds,
        right_operand=options.right_operand,
        backend=options.backend,
    )
    tuning.heuristics.save(output)
    print_line(tuning)
    print_line(
        f"Wrote {output}. Use it with wb.compile(graph, {options.backend!r}, heuristics={str(output)!r})."
    )
