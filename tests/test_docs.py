"""Tests that the manual's examples run, its links resolve, and its lists of operators and names match the code."""

import inspect
import re
from importlib import import_module
from itertools import product
from pathlib import Path
from unittest.mock import patch

import pytest

import workbench as wb
from tests.support.paths import ROOT
from workbench.backends import BACKENDS
from workbench.graph.ops import OPERATORS
from workbench.heuristics import NativeConfig, Timings, fit
from workbench.measure import sweep, tune
from workbench.rewrite import cleanup
from workbench.schedule.machine import host
from workbench.support.arithmetic import ceil_div

PAGES = {
    path.name: path
    for path in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md")))
}
# test_mutate.py and test_derivation_view.py run the first two. The others have tests of their own below.
SEPARATELY_TESTED_PAGES = {"derivation.md", "stepper.md", "heuristics.md", "heuristics-view.md"}
MODULES = ["workbench", *(f"workbench.{name}" for name in ("widgets", "regions", "heuristics", "course"))]


def read_page(page):
    return PAGES[page].read_text("utf-8")


def extract_code_blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", read_page(page), re.DOTALL)


def read_prose(path):
    return re.sub(r"```.*?```", "", path.read_text("utf-8"), flags=re.DOTALL)


def run_examples(page, **initial_variables):
    """Run each example in the scope of the previous one, or in a new scope if it imports the package."""
    scope = dict(initial_variables)
    for example in extract_code_blocks(page):
        scope = {} if "import workbench as wb" in example else scope
        exec(example, scope)


@pytest.fixture
def heuristics(tmp_path, monkeypatch):
    """Change to a directory with the timing table and `.mlgo` files that the examples read, and return the trees."""
    monkeypatch.chdir(tmp_path)
    rows = [
        ((m, n, 32), NativeConfig(m0, 4, 4), 1e-6 * n * ceil_div(m, m0) * (m0 + 2))
        for m, n, m0 in product(range(1, 21), (8, 16, 32, 64), (2, 4))
    ]
    lines = [
        ",".join(map(str, (*shape, *config, gemm_type, seconds)))
        for (shape, config, seconds), gemm_type in product(rows, ("native", "reshaped-only-rhs"))
    ]
    Path("times.csv").write_text("\n".join(["m,n,k,tile rows,n0,k0,gemm_type,seconds", *lines]))
    fitted = fit(Timings.from_rows(rows), target=host().name)
    for name in ("tuned.mlgo", "avx2.mlgo"):
        fitted.save(name)
    return fitted


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_code_blocks(page) and page not in SEPARATELY_TESTED_PAGES]
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = wb.to_onnx(wb.examples.residual_block(4, 6))
    dimensions = model.graph.input[0].type.tensor_type.shape.dim
    dimensions[0].dim_param = "batch_size"
    Path("model.onnx").write_bytes(model.SerializeToString())
    # A small model replaces the README's download, which test_networks.py covers.
    dimensions[-1].dim_param = "sequence_length"
    Path("download.onnx").write_bytes(model.SerializeToString())
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repository, filename: "download.onnx")
    monkeypatch.setattr(cleanup, "RULES", cleanup.RULES)  # examples extend RULES, OPERATORS and BACKENDS
    with patch.dict(OPERATORS), patch.dict(BACKENDS):
        run_examples(page)


def test_loop_nest_example_prints_the_documented_text(capsys):
    exec(extract_code_blocks("loops.md")[0], {})
    assert capsys.readouterr().out.startswith(extract_code_blocks("loops.md", "text")[0])


def test_rerunning_an_edited_operator_example_redefines_the_operator():
    example, formulas = extract_code_blocks("extending.md")[0].partition("assert")[0], []
    with patch.dict(OPERATORS):
        for code in (example, example.replace('"sqrt"', '"exp"')):
            exec(code, scope := {})
            formulas.append(scope["graph"].nodes[0].formula)
    assert ["exp" in formula for formula in formulas] == [False, True]


def test_heuristics_view_examples_run(heuristics):
    run_examples("heuristics-view.md")


def test_heuristics_examples_run(heuristics, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    shapes = [(2, 8, 2), (2, 8, 3), (2, 16, 2)]
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    for module in (sweep, tune):  # tuning on the default shapes takes 3 minutes
        monkeypatch.setattr(module, "default_shapes", lambda count: shapes)
    monkeypatch.setattr(sweep, "default_configs", lambda target: [NativeConfig(1, 8), NativeConfig(2, 8)])
    graph = wb.examples.transformer(length=4, width=8, heads=2, layers=1)
    cluster = distributed.LocalCluster(
        n_workers=1,
        processes=False,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
    )
    with cluster:
        address = cluster.scheduler_address
        run_examples("heuristics.md", wb=wb, h=heuristics, graph=graph, shapes=shapes, address=address)
        distributed.default_client().close()
    assert {"new.mlgo", "mine.mlgo", "cluster.jsonl"} <= {path.name for path in tmp_path.iterdir()}


def extract_anchors(path):
    """Return the anchors that a git host generates from the headings of `path`."""
    headings = re.findall(r"^#+ (.+)", read_prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    source, broken_links = PAGES[page], []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", read_prose(source))):
        name, _, anchor = link.partition("#")
        target = source.parent / name if name else source
        if not target.exists() or (anchor and anchor not in extract_anchors(target)):
            broken_links.append(link)
    assert broken_links == []


def test_documented_source_files_exist():
    """A page may omit the leading directories of a path."""
    directories = ("workbench", "widgets", "tests", "benchmarks", "notebooks")
    files = [path.as_posix() for directory in directories for path in (ROOT / directory).rglob("*.*")]
    missing_files = [
        (page, name)
        for page, path in PAGES.items()
        for name in re.findall(r"`(?:python )?((?:\w+/)*\w+\.(?:py|ipynb|cpp))\b", read_prose(path))
        if not any(file.endswith(f"/{name}") for file in files)
    ]
    assert missing_files == []


def test_operator_table_matches_the_registry():
    for kind in {operator.kind for operator in OPERATORS.values()}:
        names = sorted(name for name, operator in OPERATORS.items() if operator.kind == kind)
        assert f"| {kind} | {', '.join(names)} |" in read_page("graphs.md")


def format_signature(name, value):
    """Return `name` followed by the signature of `value`, without annotations."""
    signature = inspect.signature(value)
    parameters = [
        parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()
    ]
    unannotated = signature.replace(parameters=parameters, return_annotation=signature.empty)
    return f"{name}{unannotated}".replace("'", '"')


@pytest.mark.parametrize("module_name", MODULES)
def test_api_reference_lists_every_public_name_with_its_signature(module_name):
    module = import_module(module_name)
    section = read_page("api.md").partition(f"\n## {module_name}\n")[2].partition("\n## ")[0]
    entries = {name: entry for entry, name in re.findall(r"^\| `((\w+).*?)` \|", section, re.MULTILINE)}
    assert sorted(entries) == sorted(module.__all__)
    for name, entry in entries.items():
        # A class that only the package instantiates is listed by name alone.
        if inspect.isfunction(value := getattr(module, name)) or entry != name:
            assert entry == format_signature(name, value)
