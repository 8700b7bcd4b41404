"""Measures the latency of the graph, result and diff views: `python benchmarks/views.py [--browser]`.

By default it reports Python's CPU time. With --browser it reports the time in JupyterLab from a cell's start or a
click until the page is repainted. Run that on an idle machine."""

import argparse
import os
import random
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from time import process_time

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import workbench as wb
from tests.support import jupyter_server
from tests.support.workloads import networks
from tests.support.workloads.large_models import build_dense_graph
from workbench.draw.graph.diagrams import make_node_key
from workbench.widgets import explore

# Clicks an element, and resolves to the milliseconds until a canvas of its view has changed and been painted.
CLICK = """element => new Promise(resolve => {
  const view = element.closest('.wb-view'), start = performance.now();
  const observer = new MutationObserver(() => {
    observer.disconnect();
    requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - start)));
  });
  for (const port of view.querySelectorAll('.wb-port')) observer.observe(port, {childList: true});
  element.dispatchEvent(new MouseEvent('click', {bubbles: true}));
})"""
RUN_CELL = """index => new Promise(resolve => {
  const notebook = jupyterapp.shell.currentWidget.content, start = performance.now();
  notebook.activeCellIndex = index;
  jupyterapp.commands.execute('notebook:run-cell');
  const poll = () => notebook.widgets[index].node.querySelector('.wb-pans svg')
    ? setTimeout(() => resolve(performance.now() - start)) : requestAnimationFrame(poll);
  poll();
})"""


def build_subjects(node_count):
    block, densenet = (
        wb.examples.residual_block(),
        wb.load(networks.LIGHT_MODEL_DIRECTORY / "light_densenet121.onnx"),
    )
    result, large = wb.optimize(densenet, budget=0), build_dense_graph(node_count)
    return {
        "residual block": block,
        "residual block, optimised": wb.optimize(block, budget=0),
        "DenseNet-121": densenet,
        "DenseNet-121, optimised": result,
        "DenseNet-121, diff": wb.diff(densenet, result),
        f"{node_count:,} nodes": large,
        f"{node_count:,} nodes that repeat": build_dense_graph(node_count, repeating=True),
        f"{node_count:,} nodes, diff": wb.diff(large, wb.apply(large, "remove_no_op", check=False)),
    }


def measure_milliseconds(call):
    start = process_time()
    call()
    return 1000 * (process_time() - start)


def format_times(times):
    return f"{median(times):.0f} ({max(times):.0f})" if times else ""


def time_in_python(node_count):
    print(
        "| subject | open, ms | node, ms: median (slowest) | fold, ms | next step or block, ms |\n|---|---|---|---|---|"
    )
    for name, subject in build_subjects(node_count).items():
        views, rng = [], random.Random(0)
        open_ms = measure_milliseconds(lambda: views.append(explore(subject)) or views[0]._repr_mimebundle_())  # noqa: B023
        (view,), times = views, {"node": [], "fold": [], "next": []}
        canvas = view.canvas if hasattr(view, "canvas") else view.canvases["before"]
        for kind in ("fold", "node") * 12:
            subgraph = view.part if hasattr(view, "part") else view.visible_subgraphs["before"]
            if keys := [key for key in map(make_node_key, subgraph.nodes) if key.startswith(kind)]:
                times[kind].append(measure_milliseconds(partial(canvas.click, rng.choice(keys))))
        if hasattr(view, "slider"):
            view.next.click()  # the first step verifies the entire graph
            times["next"] = [measure_milliseconds(view.next.click) for _ in range(6)]
        assert not view.error, view.error
        print(
            f"| {name} | {open_ms:.0f} | " + " | ".join(map(format_times, times.values())) + " |", flush=True
        )
        view.close()


def time_in_browser(node_count):
    from playwright.sync_api import sync_playwright

    names = list(build_subjects(node_count))
    cells = [f"from views import *\nsubjects = build_subjects({node_count})"]
    cells += [f"explore(subjects[{name!r}])" for name in names]
    os.environ["PYTHONPATH"] = str(Path(__file__).parent.resolve())
    with (
        tempfile.TemporaryDirectory() as directory,
        jupyter_server.serve_lab(Path(directory)) as url,
        sync_playwright() as playwright,
    ):
        jupyter_server.write_notebook(Path(directory) / "notebooks" / "views.ipynb", cells)
        browser = playwright.chromium.launch(executable_path=jupyter_server.find_browser())
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(jupyter_server.TIMEOUT_SECONDS * 1000)
        page.goto(url)
        jupyter_server.open_notebook(page, "views.ipynb")
        page.wait_for_function(jupyter_server.IDLE)
        page.evaluate("jupyterapp.commands.execute('notebook:run-cell').then(() => 0)")
        print("| subject | open, ms | node, ms: median (slowest) | fold, ms |\n|---|---|---|---|")
        for index, name in enumerate(names, 1):
            open_ms, times, seen = page.evaluate(RUN_CELL, index), {"node": [], "fold": []}, set()
            canvas = page.locator(".wb-view:visible").last.locator(".wb-pans").first
            canvas.scroll_into_view_if_needed()
            for kind in ("fold", "node") * 8:
                page.wait_for_timeout(300)
                keys = canvas.locator(f"g[data-key^='{kind}:']").evaluate_all(
                    "all => all.map(g => g.dataset.key)"
                )
                if new_key := next((key for key in keys if key not in seen), None):
                    seen.add(new_key)
                    times[kind].append(canvas.locator(f"g[data-key='{new_key}']").evaluate(CLICK))
            print(
                f"| {name} | {open_ms:.0f} | " + " | ".join(map(format_times, times.values())) + " |",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--browser", action="store_true")
    parser.add_argument("--nodes", type=int, default=20_000, help="in the large graphs")
    args = parser.parse_args()
    (time_in_browser if args.browser else time_in_python)(args.nodes)
