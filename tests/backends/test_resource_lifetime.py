"""Threads, machine code and weights are released with the programs that use them."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import workbench as wb
from workbench.backends.cpu.runtime.thread_pool import ThreadPool, get_pool

SCRIPT_PREFIX = """
import atexit, os, threading, numpy as np, workbench as wb
builder = wb.GraphBuilder()
graph = builder.build(y=builder.matmul(builder.input("x", (256, 256)), np.ones((256, 256))))
program, inputs = wb.compile(graph, threads=3), {"x": np.ones((256, 256), "float32")}

def check():
    assert (program(inputs)["y"] == 256).all()

def check_forever():
    while True:
        check()

check()
threading.Thread(target=check_forever, daemon=True).start()
"""


def build_matmul():
    builder = wb.GraphBuilder()
    weights = builder.mul(np.ones((256, 256), "float32"), 0.5)
    return builder.build(y=builder.matmul(builder.input("x", (256, 256)), weights))


def check_program(program):
    assert (program({"x": np.ones((256, 256), "float32")})["y"] == 128).all()


def find_new_workers(old_threads):
    return [t for t in threading.enumerate() if t not in old_threads and t.name.startswith("workbench-")]


def assert_threads_exit(threads):
    gc.collect()
    for thread in threads:
        thread.join(timeout=10)
    assert not any(thread.is_alive() for thread in threads)


def test_pool_is_shared_and_released_with_its_last_reference():
    pool = get_pool(37)
    assert get_pool(37) is pool
    workers = start_workers(pool)
    assert len(workers) == 36
    del pool
    assert_threads_exit(workers)


def test_threads_live_exactly_as_long_as_their_programs():
    old_threads = threading.enumerate()
    programs = [wb.compile(build_matmul(), threads=count) for count in (9, 9, 10, 11)]
    for program in programs * 2:
        check_program(program)
    workers = find_new_workers(old_threads)
    assert len(workers) == 8 + 9 + 10 and all(worker.is_alive() for worker in workers)
    del program, programs
    assert_threads_exit(workers)


def start_workers(pool):
    old_threads = threading.enumerate()
    pool._start_workers()
    return find_new_workers(old_threads)


def test_interrupt_while_starting_leaves_no_threads(monkeypatch):
    start, started, pool = threading.Thread.start, [], ThreadPool(5)

    def start_until_interrupted(thread):
        if len(started) == 2:
            raise KeyboardInterrupt
        start(thread)
        started.append(thread)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", start_until_interrupted)
        start_workers(pool)
    assert_threads_exit(started)


def test_programs_are_created_run_and_dropped_concurrently():
    graph = build_matmul()
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda index: check_program(wb.compile(graph, threads=1 + index % 5)), range(30)))


def test_exit_during_a_call_and_call_during_exit():
    script = SCRIPT_PREFIX + "atexit.register(lambda: check() or print('checked'))"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (process.returncode, process.stdout, process.stderr) == (0, "checked\n", "")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_child_of_a_fork_during_a_call_starts_its_own_threads():
    script = """
import signal
for _ in range(5):
    if (pid := os.fork()) == 0:
        signal.alarm(30)
        check()
        os._exit(threading.active_count())
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 3
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", SCRIPT_PREFIX + script], check=True, timeout=120)


@pytest.mark.parametrize("backend", ["cpu", "reference", "onnxruntime"])
def test_no_cache_keeps_a_program_or_its_weights_alive(backend):
    builder = wb.GraphBuilder()
    x, weights = builder.input("x", (1, 32, 48, 48)), np.random.default_rng(0).random((32, 32, 3, 3))
    graph = builder.build(builder.mul(builder.conv(x, weights, pads=1), 2))
    result = wb.optimize(graph, budget=0, threads=1)
    program = wb.compile(result.graph, backend, threads=2)
    assert wb.verify(graph, program).ok
    objects = [graph, result.graph, program, *(t.value for t in graph.constants + result.graph.constants)]
    references = list(map(weakref.ref, [*objects, getattr(program, "_library", program)]))
    del builder, x, graph, result, program, objects
    gc.collect()
    assert [reference() for reference in references if reference() is not None] == []
