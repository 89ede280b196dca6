"""`scadapter ui` in a process of its own, and headless Chromium on its page."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys

import pytest

from tests.support.runs import wait_for


@contextlib.contextmanager
def served(export, **variables):
    """Yields the process and its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "scadapter", "ui", f"--adapter={export}", f"--port={port}"]
    process = subprocess.Popen(command, env=os.environ | variables)

    def answers():
        assert process.poll() is None
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_for(answers, pause=0.2)
        yield process, port
    finally:
        process.terminate()
        process.wait()


@contextlib.contextmanager
def blank_page():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Debian's chromium is missing.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1280, "height": 860})
        page.set_default_timeout(120_000)
        yield page
        browser.close()


@contextlib.contextmanager
def opened(port):
    """Yields the page, and a list of all that it asked other hosts for, and was refused."""
    home, elsewhere = f"http://127.0.0.1:{port}/", []
    with blank_page() as page:
        page.route(
            lambda url: not url.startswith(home),
            lambda route: (elsewhere.append(route.request.url), route.abort()),
        )
        page.goto(home)
        page.get_by_role("button", name="Stylize").wait_for()
        yield page, elsewhere
