"""A real JupyterLab or Notebook 7 on loopback with one notebook open in Chromium, for tests and benchmarks."""

import ast
import json
import os
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}
NOTEBOOK = {
    "cells": [],
    "metadata": {"kernelspec": {"name": "python3", "display_name": "Python 3"}},
    "nbformat": 4,
    "nbformat_minor": 5,
}
_RUN_CELL = """async (source) => {
  const panel = jupyterapp.shell.currentWidget;
  panel.model.sharedModel.getCell(0).setSource(source);
  panel.content.activeCellIndex = 0;
  jupyterapp.commands.execute("notebook:run-cell");
}"""
_EXECUTE = """async ([code, value]) => {
  const kernel = jupyterapp.shell.currentWidget.sessionContext.session.kernel;
  return (await kernel.requestExecute({code, store_history: false, user_expressions: {value}}).done).content;
}"""


class Lab:
    def __init__(self, page):
        self.page, self.errors, self.requests = page, [], []
        page.set_default_timeout(120_000)
        page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("request", lambda request: self.requests.append(request.url))

    def ready(self):
        self.page.wait_for_function(
            "globalThis.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )

    def python(self, code="", value="None"):
        """Run `code` in the notebook's kernel, and return the literal that `value` evaluates to."""
        reply = self.page.evaluate(_EXECUTE, [code, value])
        result = reply["user_expressions"]["value"] if reply["status"] == "ok" else reply
        assert result["status"] == "ok", "\n".join(result["traceback"])
        return ast.literal_eval(result["data"]["text/plain"])

    def clear(self, selector=".odpo-dashboard"):
        self.page.evaluate("jupyterapp.commands.execute('notebook:clear-all-cell-outputs')")
        self.page.locator(selector).wait_for(state="detached")

    def show(self, source, selector=".odpo-dashboard"):
        """Run `source` as the notebook's only cell, and return the board that it shows."""
        self.clear(selector)
        board = self.page.locator(selector)
        self.page.evaluate(_RUN_CELL, source)
        self.page.locator(f"{selector}, .jp-OutputArea [data-mime-type*=stderr]:has-text('Traceback')").first.wait_for()
        assert board.count(), self.page.locator(".jp-OutputArea").inner_text()
        return board

    def theme(self, name):
        self.page.evaluate("theme => jupyterapp.commands.execute('apputils:change-theme', {theme})", name)
        self.page.locator(f"body[data-jp-theme-name='{name}']").wait_for(state="attached")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")


@contextmanager
def browser(chromium):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(
            executable_path=chromium, args=FLAGS, ignore_default_args=["--hide-scrollbars"]
        )
        try:
            yield launched
        finally:
            launched.close()


@contextmanager
def server(folder, app="jupyterlab"):
    """Yields the address of a notebook in a JupyterLab that keeps all its files in `folder`."""
    for name, values in SETTINGS.items():
        file = folder / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True)
        file.write_text(json.dumps(values))
    (folder / "work").mkdir()
    (folder / "work" / "run.ipynb").write_text(json.dumps(NOTEBOOK))
    homes = {f"JUPYTER_{name.upper()}_DIR": name for name in ("config", "data", "runtime")}
    homes |= {"JUPYTERLAB_SETTINGS_DIR": "settings", "JUPYTERLAB_WORKSPACES_DIR": "spaces", "IPYTHONDIR": "ipython"}
    token = secrets.token_hex(16)
    env = os.environ | {name: str(folder / home) for name, home in homes.items()}
    env |= {"JUPYTER_TOKEN": token, "PYTHONPATH": str(ROOT), "TRANSFORMERS_VERBOSITY": "error"}
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
    options += ["--LabApp.extension_manager=readonly"]
    route = "lab/tree" if app == "jupyterlab" else "notebooks"
    with (folder / "server.log").open("w") as log:
        command = [sys.executable, "-m", app, *options]
        process = subprocess.Popen(command, cwd=folder / "work", env=env, stdout=log, stderr=log)
    try:
        while not list((folder / "runtime").glob("jpserver-*-open.html")):
            assert process.poll() is None, (folder / "server.log").read_text()
            time.sleep(0.1)
        port = json.loads(next((folder / "runtime").glob("jpserver-*.json")).read_text())["port"]
        yield f"http://127.0.0.1:{port}/{route}/run.ipynb?token={token}"
    finally:
        process.terminate()
        process.wait()


@contextmanager
def notebook(launched, folder, width=1280, height=1100, app="jupyterlab"):
    with server(folder, app) as address:
        page = launched.new_page(viewport={"width": width, "height": height})
        try:
            lab = Lab(page)
            page.goto(address)
            lab.ready()
            page.evaluate("jupyterapp.shell.collapseLeft()")
            yield lab
        finally:
            page.close()
