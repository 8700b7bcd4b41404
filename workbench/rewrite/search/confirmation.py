"""Times the full graph with the chosen candidates, since a gain in a subgraph may be lost outside it."""

from workbench.measure.paired_timing import Baseline
from workbench.rewrite.search.evaluation import is_full_graph
from workbench.rewrite.search.state import SearchState
from workbench.support.errors import WorkbenchError


def confirm_choices(state: SearchState, baseline: Baseline, deadline: float) -> None:
    """Drop the half of the choices that saves less, until the graph is faster than `baseline` or `deadline` passes."""
    while not (confirmation := state.get_confirmation()).is_complete:
        choices = confirmation.choices[: confirmation.kept_count]
        if choices and not (len(choices) == 1 and is_full_graph(state.tasks[choices[0].task_index])):
            try:
                timing = baseline.measure_candidate(state.build_graph(choices), deadline)
            except WorkbenchError:  # as when no inputs can be generated for the graph
                state.confirmation = confirmation._replace(is_complete=not state.requires_confirmation)
                return
            if timing is None:
                return
            if timing.after >= timing.before:
                state.requires_confirmation = True
                state.confirmation = confirmation._replace(kept_count=len(choices) // 2)
                continue
        state.confirmation = confirmation._replace(is_complete=True)
