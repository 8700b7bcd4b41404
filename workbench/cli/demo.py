"""`workbench demo`: optimizes, verifies and benchmarks one of the example networks."""

import argparse

import workbench as wb
from workbench.cli.arguments import add_report_argument, add_search_arguments, add_threads_argument
from workbench.cli.output import check_output_path
from workbench.cli.pipeline import benchmark_result, optimize_and_verify
from workbench.support.errors import WorkbenchError
from workbench.support.formatting import format_suggestion

HELP = "Optimise, verify and time a built-in example."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "example", nargs="?", default="residual_block", help="such as resnet50 or transformer"
    )
    add_threads_argument(parser)
    add_report_argument(parser)
    add_search_arguments(parser, default_backend="cpu")


def run_command(options: argparse.Namespace) -> None:
    check_output_path("--report", options.report, {})
    examples = wb.examples.EXAMPLES
    if options.example not in examples:
        suggestion = format_suggestion(options.example, examples)
        raise WorkbenchError(f"There is no example {options.example!r}. {suggestion}")
    result, verification = optimize_and_verify(examples[options.example](), options)
    benchmark_result(result, verification, options)
