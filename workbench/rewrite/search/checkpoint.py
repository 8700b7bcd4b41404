"""Storing a search's state in the disk cache, so that a later call resumes it or, if it is finished, replays it."""

import json
import zlib
from dataclasses import astuple, replace
from itertools import starmap

import numpy as np

from workbench.backends import is_built_in
from workbench.measure.paired_timing import Baseline
from workbench.rewrite.search.results import Trial
from workbench.rewrite.search.state import Confirmation, SearchState, TaskChoice, TaskState
from workbench.support import cache

# With no budget, a search over fewer tasks is faster than computing its key.
_MIN_PREDICTED_TASK_COUNT = 6


def compute_key(state: SearchState, backend: str, threads: int | None, is_measured: bool) -> str | None:
    """Return everything that the outcome depends on, or None if this search is not stored.

    The key excludes the budget, so a call with any budget continues the work of earlier calls."""
    is_slow = is_measured or (backend == "cpu" and len(state.tasks) >= _MIN_PREDICTED_TASK_COUNT)
    if not (state.tasks and is_slow and is_built_in(backend)):
        return None
    graph = state.graph
    # Candidates are verified on the weights.
    checksums = [zlib.crc32(np.asarray(t.value).data) for t in graph.constants if is_measured and t.is_static]
    # Even with no budget the weights determine the tasks, because nodes with non-finite weights are excluded.
    task_node_names = [[node.name for node in nodes] for task in state.tasks for nodes in task.occurrences]
    node_names = [node.name for node in graph.nodes]
    code_digest = cache.compute_source_digest(
        "rewrite", "measure"
    )  # the timing key covers the layers below these
    return repr(
        (
            Baseline(graph, backend, threads).cache_key,
            node_names,
            task_node_names,
            checksums,
            code_digest,
            is_measured,
        )
    )


def store_state(key: str, state: SearchState) -> None:
    tasks = {
        index: [[astuple(trial) for trial in trials], *fields]
        for index, (trials, *fields) in state.task_states.items()
    }
    entry = tasks, state.confirmation, state.requires_confirmation, state.compile_rates
    cache.store_entry("searches", key, json.dumps(entry).encode())


def restore_state(key: str, state: SearchState) -> SearchState:
    """Return `state` with the progress that is stored under `key`, if there is any."""
    if (entry := cache.load_entry("searches", key)) is None:
        return state
    tasks, (choices, *confirmation), requires_confirmation, compile_rates = json.loads(entry)
    task_states = {}
    for index, (rows, candidate_indices, pending, *fields) in tasks.items():
        trials = (replace(trial, cached=trial.measured is not None) for trial in starmap(Trial, rows))
        task_states[int(index)] = TaskState(tuple(trials), tuple(candidate_indices), tuple(pending), *fields)
    return replace(
        state,
        task_states=task_states,
        confirmation=Confirmation(tuple(map(TaskChoice._make, choices)), *confirmation),
        requires_confirmation=requires_confirmation,
        compile_rates=compile_rates,
    )
