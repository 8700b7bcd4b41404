"""Runs a sample of the cases of `benchmarks/conformance.py` and `benchmarks/exporters.py`."""

import re

import pytest

from tests.support import conformance
from workbench.comparison.arrays import TOLERANCES

# Each of these cases has failed in the past.
REGRESSION_CASES = re.compile(
    r"test_(mod_float|celu_float16$|not_2d|gemm_(high_rank|linear)|cast_FLOAT_to_FLOAT8E4M3FN$)"
)


@pytest.fixture(scope="module")
def cases():
    return conformance.collect_cases()


def test_sample_of_onnx_operator_cases(cases):
    verdicts = {case.name: conformance.check_case(case) for case in cases[::12]}
    assert not {name: verdict for name, verdict in verdicts.items() if verdict[1] in ("wrong", "crashed")}
    counted_outcomes = [outcome for is_counted, outcome, _ in verdicts.values() if is_counted]
    assert len(counted_outcomes) > 100 and sum(
        outcome.startswith("passed") for outcome in counted_outcomes
    ) >= 0.95 * len(counted_outcomes)


def test_operator_regression_cases(cases):
    outcomes = {
        case.name: conformance.check_case(case)[1] for case in cases if REGRESSION_CASES.match(case.name)
    }
    assert outcomes and not {
        name: outcome for name, outcome in outcomes.items() if not outcome.startswith("passed")
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["Detector torchscript", "Gpt torchscript opset 14", "Iterate dynamo", "UNet quantised QDQ"]
)
def test_model_exported_from_pytorch(name, tmp_path):
    pytest.importorskip("torch")
    from tests.support.workloads import exported_models

    graph, optimized, verification, (generated_error, saved_error) = exported_models.check_exported_model(
        name, tmp_path
    )
    assert verification.ok and len(optimized.nodes) < len(graph.nodes) and saved_error < TOLERANCES[4]
    assert "Iterate" not in name or {"If", "Loop"} <= {node.op for node in optimized.nodes}
    # In the quantized model, an average that is exactly half a step may round either way.
    assert generated_error < TOLERANCES[4] or ("QDQ" in name and verification.outputs[0].unstable_count)
