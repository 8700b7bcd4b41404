"""On a GPU too, any sequence of primitives either raises a WorkbenchError or leaves the values unchanged."""

import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.support import fake_cupy
from tests.support.schedules import apply_random_primitives, assert_equals_reference, formula_graphs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The host harness needs Linux.")


@st.composite
def row_graphs(draw):
    """Stages that share rows, which fuse into one kernel only while their schedules agree."""
    builder = wb.GraphBuilder()
    x = builder.input("x", (draw(st.integers(1, 9)), draw(st.sampled_from([3, 8, 33, 100, 260]))))
    shifted = builder.sub(x, builder.reduce_max(x, -1))
    result = builder.mul(shifted, builder.reduce_sum(shifted, -1))
    return builder.build(result, *[shifted] * draw(st.booleans()))


def test_random_primitives_keep_the_values(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", fake_cupy.FakeCupy())
    programs = []

    @settings(max_examples=max(settings().max_examples, 150))
    @given(st.one_of(formula_graphs(), formula_graphs(), row_graphs()), st.booleans(), st.data())
    def compile_random_schedule(graph, auto_schedule, data):
        schedule = wb.lower(graph, "cuda", auto_schedule=auto_schedule)
        for index, nest in enumerate(schedule.nests):
            scheduled = apply_random_primitives(
                nest if data.draw(st.booleans()) else nest.unscheduled, data.draw
            )
            assert scheduled.trace.replay(nest.unscheduled) == scheduled
            compile(str(scheduled), "nest", "exec")
            schedule = schedule.replace_nest(index, scheduled)
        programs.append(wb.compile(graph, schedule=schedule))

    compile_random_schedule()  # all are compiled before any runs, so that the host's compiler starts once
    for program in programs:
        try:
            assert_equals_reference(program)
        except Exception as error:
            error.add_note("\n\n".join(f"{nest.trace}\n{nest}" for nest in program.schedule.nests))
            raise
    nests = [nest for program in programs for nest in program.schedule.nests]
    assert any(nest.has_thread_reduction for nest in nests)
    assert any(cache.is_double_buffered for nest in nests for cache in nest.caches)
