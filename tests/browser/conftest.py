"""One JupyterLab and one browser page for all browser tests. Any console error fails the test."""

import os

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.jupyter_server import TIMEOUT_SECONDS, find_browser, serve_lab


@pytest.fixture(scope="package")
def chromium():
    if (path := find_browser()) is None:
        message = "No browser was found. Put chromium on PATH, for example with `apt-get install chromium`."
        (pytest.fail if os.environ.get("CI") else pytest.skip)(message)
    expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="package")
def lab_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="package")
def lab(chromium, lab_directory):
    """Yield the JupyterLab page, and the list that collects its console errors."""
    errors = []
    with serve_lab(lab_directory) as url:
        page = chromium.new_page(viewport={"width": 1280, "height": 900}, permissions=["clipboard-read"])
        page.set_default_timeout(TIMEOUT_SECONDS * 1000)
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
        page.goto(url)
        page.wait_for_function("window.jupyterapp?.shell.currentWidget?.title.label === '00_tour.ipynb'")
        yield page, errors
        page.close()


@pytest.fixture
def page(lab):
    page, errors = lab
    yield page
    failures = page.locator("[data-mime-type='application/vnd.jupyter.stderr'], .wb-view [role=alert]")
    all_errors, errors[:] = errors + failures.filter(visible=True).all_inner_texts(), []
    assert all_errors == []
