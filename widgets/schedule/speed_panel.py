"""The panel that checks and times each version of a nest in the background, and charts the results."""

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from workbench.backends.cuda.device import why_no_gpu
from workbench.draw.core.markup import (
    Markup,
    render_button,
    render_error,
    render_muted,
    render_note,
    render_root,
    render_title,
    tag,
)
from workbench.draw.core.picture import Picture
from workbench.draw.report.verification import render_mismatch, render_verdict
from workbench.draw.schedule.versions import VersionRow, describe_speed, draw_versions
from workbench.loop_ir.nest import LoopNest
from workbench.measure.hardware import PeakRate, measure_peak_rate
from workbench.measure.nest_benchmark import NestBenchmark, NestMeasurement
from workbench.schedule.machine import Target
from workbench.support.errors import WorkbenchError
from workbench.support.formatting import format_count

from ..base.canvas import Canvas
from ..base.view import describe_error
from .background import JobQueue

_EXECUTOR = ThreadPoolExecutor(1, "schedule-timing")  # one for all views, so that no two timings overlap
_MAX_AUTOMATIC_STATEMENTS = 3e8  # a longer run cannot be interrupted for seconds, so it waits for a click
_QUEUED, _TOO_LONG = "measuring…", "not run: it may take long"
MEASURE_KEY = "measure:"


class ChartEntry(NamedTuple):
    key: str
    label: str
    nest: LoopNest


class SpeedPanel:
    """`before_timing` is called before each measurement, to wait for other work that would disturb it."""

    def __init__(
        self,
        backend: str,
        machine: Target,
        on_click: Callable[[str], object],
        before_timing: Callable[[], object],
    ) -> None:
        self._machine, self._before_timing = machine, before_timing
        self._processor = format_count(machine.threads, "thread") if backend == "cpu" else "the GPU"
        self.unavailable_reason = why_no_gpu() if backend == "cuda" else None
        self.jobs, self._lock = JobQueue(_EXECUTOR), threading.Lock()
        self.peak: PeakRate | None = None
        self._results: dict[Hashable, NestMeasurement | Exception | str] = {}  # a str is a status
        self._shown: tuple[NestBenchmark, Sequence[ChartEntry], ChartEntry] | None = None
        self.canvas = Canvas(on_click, height=330, pans=False, shrinks=True)

    def show_versions(
        self, benchmark: NestBenchmark, entries: Sequence[ChartEntry], current: ChartEntry
    ) -> None:
        """Chart `entries`, and queue the measurement of `current` and of any other that has none."""
        self._shown = benchmark, entries, current
        for entry in (current, *entries):
            if (benchmark, entry.nest) in self._results:
                continue
            if self.unavailable_reason:
                self._results[benchmark, entry.nest] = "not run"
            elif benchmark.estimate_statement_count(entry.nest) > _MAX_AUTOMATIC_STATEMENTS:
                self._results[benchmark, entry.nest] = _TOO_LONG
            else:
                self._queue_measurement(benchmark, entry.nest)
        self._redraw()

    def measure_current(self) -> None:
        """Queue a new measurement of the current entry, however long it may take."""
        if self.unavailable_reason:
            raise WorkbenchError(self.unavailable_reason)
        if self._shown and self.get_current_result() != _QUEUED:
            self._queue_measurement(self._shown[0], self._shown[2].nest)
            self._redraw()

    def get_current_result(self) -> NestMeasurement | Exception | str | None:
        return self._shown and self._results.get((self._shown[0], self._shown[2].nest))

    def _queue_measurement(self, benchmark: NestBenchmark, nest: LoopNest) -> None:
        self._results[benchmark, nest] = _QUEUED
        self.jobs.submit(partial(self._measure_nest, benchmark, nest))

    def _measure_nest(self, benchmark: NestBenchmark, nest: LoopNest) -> None:
        self._before_timing()
        try:
            result: NestMeasurement | Exception = benchmark.measure_nest(nest)
            # Other load can only lower a measured peak, so the best one so far is kept.
            self.peak = max(filter(None, [self.peak, measure_peak_rate(self._machine)]))
        except Exception as error:
            result = error.with_traceback(None)
        self._results[benchmark, nest] = result
        self._redraw()

    def draw_chart(self) -> Picture:
        assert self._shown is not None
        benchmark, entries, _ = self._shown
        rows = []
        for key, label, nest in entries:
            result = self._results.get((benchmark, nest), _QUEUED)
            measurement = result if isinstance(result, NestMeasurement) else None
            rows.append(VersionRow(key, label, measurement, result if isinstance(result, str) else "failed"))
        return draw_versions(rows, benchmark.flops, self.peak)

    def _render_current(self, benchmark: NestBenchmark) -> list[Markup | None]:
        result = self.get_current_result()
        if self.unavailable_reason:
            return [render_note(f"These nests cannot be checked or timed here. {self.unavailable_reason}")]
        if isinstance(result, Exception):
            return [render_error(describe_error(result), role="alert")]
        if isinstance(result, NestMeasurement):
            speed = tag("span", describe_speed(result, benchmark.flops, self.peak))
            again = render_button("Time again", data_key=MEASURE_KEY)
            summary = tag("div", render_verdict(result.verification), speed, again, class_="wb-title")
            return [summary, render_mismatch(result.verification)]
        button = render_button("Run it anyway", data_key=MEASURE_KEY) if result == _TOO_LONG else None
        return [tag("div", render_muted(result), button, class_="wb-title")]

    def _redraw(self) -> None:
        with self._lock:  # both threads redraw, and the later state must be sent last
            assert self._shown is not None
            benchmark, _, current = self._shown
            scope = "the whole program" if benchmark.runs_whole_graph else "this kernel alone, on random data"
            title = render_title("How fast is each version?", render_muted(f"{scope}, on {self._processor}"))
            chart = tag("div", self.draw_chart().inline_svg, class_="wb-chart")
            self.canvas.show(render_root(title, *self._render_current(benchmark), chart), current.key)
