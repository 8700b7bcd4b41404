"""Any sequence of primitives either raises a WorkbenchError or leaves the values unchanged."""

from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.support.schedules import apply_random_primitives, assert_equals_reference, formula_graphs


@settings(max_examples=max(settings().max_examples, 150))
@given(formula_graphs(), st.booleans(), st.data())
def test_random_primitives_keep_the_values(graph, auto_schedule, data):
    schedule = wb.lower(graph, threads=2, auto_schedule=auto_schedule)
    for index, nest in enumerate(schedule.nests):
        start = nest if data.draw(st.booleans()) else nest.unscheduled
        scheduled = apply_random_primitives(start, data.draw)
        assert scheduled.trace.replay(nest.unscheduled) == scheduled
        compile(str(scheduled), "nest", "exec")
        schedule = schedule.replace_nest(index, scheduled)
    assert_equals_reference(wb.compile(graph, schedule=schedule))
