"""The subjects that `benchmark` accepts, and the times that it reports."""

import numpy as np
import pytest

import workbench as wb
from workbench.measure.timing import format_duration


def build_graph(function, dtype="float32"):
    b = wb.GraphBuilder()
    return b.build(y=function(b, b.input("x", (4, 5), dtype)))


def test_benchmark_takes_graphs_programs_and_callables():
    graph, calls = build_graph(lambda b, x: b.relu(x)), []
    subjects = {
        "graph": graph,
        "program": wb.compile(graph, "reference"),
        "plain": lambda: calls.append(None),
        "numpy": lambda inputs: np.maximum(inputs["x"], 0),
    }
    times = wb.benchmark(subjects, seconds=0.02)
    assert list(times) == list(subjects) and calls
    assert all(len(result.samples) >= 7 and min(result.samples) > 0 for result in times.values())


def test_benchmark_reports_known_durations_and_alternates_calls(monkeypatch):
    now, call_order = [0.0], []

    def make_call(name, durations):
        def advance_clock():
            call_order.append(name)
            now[0] += durations.pop()

        return advance_clock

    monkeypatch.setattr("workbench.measure.timing.perf_counter", lambda: now[0])
    monkeypatch.setattr("workbench.backends.program.perf_counter", lambda: now[0])
    calls = {"slow": make_call("slow", [9, 4, 90, 6, 5, 7, 3]), "fast": make_call("fast", [2] * 7)}
    times = wb.benchmark(calls)
    assert call_order == ["slow", "fast"] * 7
    assert (times["slow"].median, times["slow"].quartiles, times["fast"].median) == (6, (4, 9), 2)
    assert (times.speedup("slow"), times.speedup("fast")) == (1, 3)


def test_format_duration():
    assert [format_duration(s) for s in (2e-6, 0.0009999, 0.0123, 3)] == ["2 µs", "1 ms", "12.3 ms", "3 s"]


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -1, "1", None])
def test_invalid_seconds_raise(value):
    with pytest.raises(wb.WorkbenchError, match="seconds must be a finite number"):
        wb.benchmark({"nothing": lambda: None}, seconds=value)
