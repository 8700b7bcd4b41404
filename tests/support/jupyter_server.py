"""A private JupyterLab, started by `workbench lab`, for a browser to drive."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

TIMEOUT_SECONDS = 90  # for each wait
IDLE = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false"},
    "notebook-extension/tracker": {"windowingMode": "none"},  # so that every cell is in the page
}


def find_browser():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextmanager
def serve_lab(directory):
    """Start JupyterLab and yield its URL. The notebooks and all of Jupyter's files are under `directory`."""
    for name, values in SETTINGS.items():
        path = directory / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    subdirectories = {
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
    }
    environment = os.environ | {
        name: str(directory / subdirectory) for name, subdirectory in subdirectories.items()
    }
    flags = [
        f"--dir={directory / 'notebooks'}",
        "--no-browser",
        "--ip=127.0.0.1",
        "--port=0",
        f"--IdentityProvider.token=t{secrets.token_hex()}",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
        "--LabApp.expose_app_in_browser=True",
    ]
    log = directory / "server.log"
    with log.open("w") as file:
        command = [sys.executable, "-m", "workbench", "lab", *flags]
        server = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        # Jupyter writes this page, which it would open for the user, once it knows its address.
        while not (
            match := re.search(
                r'href="(http[^"]+)"', _read_matching_files(directory / "runtime", "*-open.html")
            )
        ):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield match[1]
    finally:
        server.terminate()
        try:
            server.wait(20)
        except subprocess.TimeoutExpired:
            server.kill()


def _read_matching_files(directory, pattern):
    return "".join(path.read_text() for path in directory.glob(pattern))


def write_notebook(path, cells):
    import nbformat

    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)), metadata=kernel), path
    )


def open_notebook(page, name):
    page.wait_for_function(IDLE)
    page.evaluate("path => jupyterapp.commands.execute('docmanager:open', {path}).then(() => 0)", name)
    page.wait_for_function("name => jupyterapp.shell.currentWidget.title.label === name", arg=name)


def run_all_cells(page):
    page.wait_for_function(IDLE)
    assert page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')") is True
