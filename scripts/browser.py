"""Real JupyterLab in Chromium, with no network: for the browser test, the benchmark and the screenshot."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import nbformat
from playwright.sync_api import Locator, Page, Route, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
_SERVER = [
    "--allow-root",
    "--no-browser",
    "--ip=127.0.0.1",
    "--port=0",
    "--LabApp.expose_app_in_browser=True",
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]
_CHROMIUM_FLAGS = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
_KERNEL_IDLE = """() => {
    const context = window.jupyterapp?.shell.currentWidget?.sessionContext
    return context?.isReady && context.session?.kernel?.status === "idle"
}"""
# anywidget logs this whenever a page is busy for 2 s while a widget loads. Our widgets work all the same.
_LATE = "[anywidget] Failed to initialize model."
_ALWAYS_LATE = """{
    const timeout = AbortSignal.timeout.bind(AbortSignal)
    AbortSignal.timeout = (ms) => {
        if (ms !== 2000) return timeout(ms)
        const deadline = new AbortController()
        queueMicrotask(() => deadline.abort())
        return deadline.signal
    }
}"""
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false"},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


@dataclass
class Notebook:
    page: Page
    faults: list[str] = field(default_factory=list)  # console errors, and requests to any other host
    late_widgets: int = 0  # This counts the widgets that missed anywidget's deadline.

    def make_widgets_late(self) -> None:
        """Have every widget miss anywidget's deadline for loading from now on, as on a busy machine."""
        self.page.add_init_script(_ALWAYS_LATE)
        self.page.evaluate(f"() => {_ALWAYS_LATE}")

    def note_error(self, text: str) -> None:
        if text == _LATE:
            self.late_widgets += 1
        else:
            self.faults.append(text)

    def command(self, name: str, **arguments: object) -> None:
        self.page.evaluate("([name, args]) => { jupyterapp.commands.execute(name, args) }", [name, arguments])

    def run_cell(self, index: int) -> Locator:
        """Returns its output."""
        self.page.evaluate("(at) => { jupyterapp.shell.currentWidget.content.activeCellIndex = at }", index)
        self.command("notebook:run-cell")
        return self.page.locator(".jp-Cell").nth(index).locator(".jp-OutputArea")

    def restart_kernel(self) -> None:
        """Returns once the new kernel is idle."""
        self.page.evaluate(
            "async () => { await jupyterapp.shell.currentWidget.sessionContext.restartKernel() }"
        )
        self.page.wait_for_function(_KERNEL_IDLE)

    def save(self) -> None:
        self.page.evaluate("async () => { await jupyterapp.commands.execute('docmanager:save') }")

    def export(self) -> str:
        """Export the notebook as HTML by JupyterLab's own command, with its defaults, and return the page."""
        self.page.evaluate("() => { window.open = (address) => { window.exportAddress = address } }")
        self.command("notebook:export-to-format", format="html")
        self.page.locator(".jp-Dialog .jp-mod-accept").click()
        address = self.page.wait_for_function("window.exportAddress").json_value()
        return self.page.evaluate("async (address) => (await fetch(address)).text()", address)

    def button(self, label: str) -> Locator:
        return self.page.locator("button.jupyter-button:visible").get_by_text(label, exact=True)

    def box(self, label: str) -> Locator:
        return self.page.locator(".jp-OutputArea").get_by_label(label, exact=True).filter(visible=True)

    def tab(self, title: str) -> None:
        self.page.locator(".widget-tab .lm-TabBar-tab, .jupyter-widget-tab .lm-TabBar-tab").get_by_text(
            title, exact=True
        ).click()

    def text(self, words: str) -> Locator:
        """Waits until the words are on show in an output."""
        found = self.page.locator(".jp-OutputArea").get_by_text(words).filter(visible=True).first
        found.wait_for()
        return found


@contextmanager
def notebook(folder: Path, cells: Sequence[str], width: int = 1280, height: int = 1400) -> Iterator[Notebook]:
    """A notebook of these cells in `folder`, open and with its kernel idle."""
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    book = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)), metadata=kernel)
    nbformat.write(book, folder / "panels.ipynb")
    with _server(folder) as (url, token), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_CHROMIUM_FLAGS)
        opened = Notebook(page := browser.new_page(viewport={"width": width, "height": height}))

        def refuse(route: Route) -> None:
            opened.faults.append(f"request to {route.request.url}")
            route.abort()

        page.set_default_timeout(90_000)
        page.route(lambda address: not address.startswith((url, "blob:", "data:")), refuse)
        page.on("console", lambda line: opened.note_error(line.text) if line.type == "error" else None)
        page.on("pageerror", lambda error: opened.note_error(str(error)))
        page.goto(f"{url}lab/tree/panels.ipynb?token={token}")
        page.wait_for_function(_KERNEL_IDLE)
        page.evaluate("async () => { await jupyterapp.restored; jupyterapp.shell.collapseLeft() }")
        yield opened


@contextmanager
def _server(folder: Path) -> Iterator[tuple[str, str]]:
    private, token = folder / ".jupyter", secrets.token_hex()
    for name, values in _SETTINGS.items():
        file = private / "config/lab/user-settings/@jupyterlab" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "JUPYTER_TOKEN": token,
        **{f"JUPYTER_{name.upper()}_DIR": str(private / name) for name in ("config", "data", "runtime")},
        "IPYTHONDIR": str(private / "ipython"),
    }
    with (private / "server.log").open("w") as log:
        command = [sys.executable, "-m", "jupyterlab", *_SERVER]
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        while not (url := _url_once_listening(private / f"runtime/jpserver-{server.pid}.json")):
            if server.poll() is not None:
                raise RuntimeError(f"JupyterLab did not start:\n{(private / 'server.log').read_text()}")
            time.sleep(0.1)
        yield url, token
    finally:
        server.terminate()
        server.wait()


def _url_once_listening(info: Path) -> str | None:
    """Return the server's address, or None until it has written this file and then opened its port."""
    with suppress(FileNotFoundError, json.JSONDecodeError, ConnectionRefusedError):
        server = json.loads(info.read_text())
        socket.create_connection(("127.0.0.1", server["port"])).close()
        return server["url"]
    return None
