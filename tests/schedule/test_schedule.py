"""`lower`, and compiling the schedule that it returns."""

import numpy as np
import pytest

import workbench as wb
from tests.support.oracle import assert_outputs_close, make_random_array, run_onnxruntime


def build_dense(seed=0, column_count=24):
    builder = wb.GraphBuilder()
    weights = make_random_array(16, column_count, seed=seed)
    return builder.build(y=builder.relu(builder.matmul(builder.input("x", (9, 16)), weights)))


def replay_every_trace(schedule):
    for index, nest in enumerate(schedule.nests):
        scope = {"nest": nest.unscheduled}
        exec(str(nest.trace), scope)
        compile(str(scope["nest"]), "nest", "exec")
        schedule = schedule.replace_nest(index, scope["nest"])
    return schedule


@pytest.mark.parametrize("name", ["residual_block", "transformer", "masked_where", "dcgan"])
def test_automatic_traces_replay_to_the_same_code(name):
    graph = wb.optimize(wb.examples.EXAMPLES[name](), budget=0).graph
    replayed = replay_every_trace(wb.lower(graph))
    assert wb.compile(graph, schedule=replayed).source == wb.compile(graph).source


@pytest.mark.parametrize("auto_schedule", [False, True])
def test_unscheduled_nests_of_a_network_equal_onnxruntime(auto_schedule):
    graph = wb.examples.transformer(length=8, width=16, heads=2, layers=1)
    schedule, inputs = wb.lower(graph, auto_schedule=auto_schedule), wb.sample_inputs(graph)
    for index, nest in enumerate(schedule.nests):
        schedule = schedule.replace_nest(index, nest.unscheduled)
    assert_outputs_close(
        wb.compile(graph, schedule=schedule)(inputs), run_onnxruntime(wb.to_onnx(graph), inputs)
    )


def test_kernels_point_to_their_nests_around_an_opaque_node():
    builder = wb.GraphBuilder()
    graph = builder.build(y=builder.relu(builder.hardmax(builder.neg(builder.input("x", (4, 6))))))
    program = wb.compile(graph, schedule=wb.lower(graph))
    assert [list(kernel.nest_indices) for kernel in program.kernels] == [[0], [], [1]]
    assert [bool(kernel.assembly) for kernel in program.kernels] == [True, False, True]


def test_tile_option_chooses_the_parameters_of_the_trace():
    nest = wb.lower(build_dense(), threads=1, tile=(3, 8, 4)).nests[0]
    assert sorted(call.arguments[1] for call in nest.trace if call.primitive == "split") == [3, 8]
    assert [loop.unroll_factor for loop in nest.loops if loop.is_reduction] == [4]


def test_program_uses_the_threads_of_its_schedule():
    graph = build_dense()
    assert wb.compile(graph, schedule=wb.lower(graph, threads=1)).threads == 1


def test_schedule_for_another_graph_is_refused():
    with pytest.raises(wb.WorkbenchError, match="another graph"):
        wb.compile(build_dense(seed=1), schedule=wb.lower(build_dense(seed=0)))


def test_nest_of_another_computation_is_refused():
    schedule, other = wb.lower(build_dense()), wb.lower(build_dense(column_count=25))
    with pytest.raises(wb.WorkbenchError, match="does not compute"):
        schedule.replace_nest(0, other.nests[0])
    with pytest.raises(wb.WorkbenchError, match="no nest 1"):
        schedule.replace_nest(1, schedule.nests[0])


def test_misused_schedule_option_is_explained():
    graph = build_dense()
    schedule = wb.lower(graph)
    with pytest.raises(wb.WorkbenchError, match="replace_nest"):
        wb.compile(graph, schedule=schedule.nests[0])
    with pytest.raises(wb.WorkbenchError, match="tile="):
        wb.compile(graph, schedule=schedule, tile=(4, 8))
    with pytest.raises(wb.WorkbenchError, match="'reference'"):
        wb.compile(graph, "reference", schedule=schedule)


def test_tensor_names_become_identifiers():
    builder = wb.GraphBuilder()
    names = ["for", "0", "a b\n)", "a/b", "<x>"]
    graph = builder.build(y=builder.sum(*(builder.input(name, (3,)) for name in names)))
    (nest,) = wb.lower(graph, auto_schedule=False).nests
    inputs = {operand.name: np.full(3, 2.0**index) for index, operand in enumerate(nest.operands)}
    exec(str(nest), inputs)
    assert inputs["y"].tolist() == [62] * 3
