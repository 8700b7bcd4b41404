"""Edits a nest with the mouse and the keyboard in a real JupyterLab, and runs the code that the view copies."""

from playwright.sync_api import expect

from tests.support.jupyter_server import open_notebook, run_all_cells, write_notebook

SOURCE = """import workbench as wb
from workbench.widgets import explore
b = wb.GraphBuilder()
A, B = b.input("A", (24, 16)), b.input("B", (16, 32))
product = b.build(y=b.formula("y[i, j] = sum[k](A[i, k] * B[k, j])", A=A, B=B))
view = explore(wb.lower(product, auto_schedule=False))
view"""
EXECUTE_SCRIPT = """async code => {
  const kernel = jupyterapp.shell.currentWidget.sessionContext.session.kernel;
  return (await kernel.requestExecute({ code }).done).content.status;
}"""


def test_a_nest_is_edited_timed_animated_and_copied(page, lab_directory):
    write_notebook(lab_directory / "notebooks" / "schedule.ipynb", [SOURCE])
    open_notebook(page, "schedule.ipynb")
    run_all_cells(page)
    view = page.locator(".wb-schedule:visible")
    view.locator(".wb-line[data-key='loop:k']").first.click()
    expect(view.locator(".wb-primitives")).to_contain_text("threads would race")
    view.locator(".wb-line[data-key='loop:j']").first.click()
    view.get_by_title('split("j", 8)', exact=True).click()
    expect(view.locator(".wb-added").first).to_contain_text("for j_outer in range(4):")
    view.get_by_placeholder("Any call").fill("vectorize(j_inner)")
    view.get_by_placeholder("Any call").press("Enter")
    expect(view.locator("g[data-key='version:2']")).to_contain_text("✓")
    expect(view.locator(".wb-assembly .wb-load").first).to_be_visible()

    view.get_by_label("Step").fill("5")
    expect(view.locator(".wb-frames output")).to_contain_text("j_inner = 5")
    expect(view.locator("path[data-frame]:not(.wb-past, .wb-future)")).to_have_count(3)

    view.get_by_role("button", name="Undo").click()
    expect(view.locator(".wb-steps button")).to_have_count(2)
    view.get_by_role("button", name="Redo").click()
    expect(view.locator(".wb-steps button")).to_have_count(3)
    view.get_by_role("button", name="Copy as code").click()
    code = page.evaluate("navigator.clipboard.readText()")
    assert page.evaluate(EXECUTE_SCRIPT, f"{code}\nassert edited.nests[0] == view.nest") == "ok"
