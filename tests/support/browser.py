"""`scadapter ui` in a process of its own, and headless Chromium on its page."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections import namedtuple

import pytest

Served = namedtuple("Served", "process address")


@contextlib.contextmanager
def served(export, port=0, **variables):
    command = [sys.executable, "-m", "scadapter", "ui", f"--adapter={export}", f"--port={port}"]
    with subprocess.Popen(
        command, env=os.environ | variables, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield Served(
                process, next(line for line in process.stderr if "page is at" in line).split()[-1]
            )
        finally:
            process.terminate()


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
def opened(address):
    """Yields the page, and a list of all that it asked other hosts for, and was refused."""
    home, elsewhere = address.partition("#")[0], []
    with blank_page() as page:
        page.route(
            lambda url: not url.startswith((home, "blob:")),
            lambda route: (elsewhere.append(route.request.url), route.abort()),
        )
        page.goto(address)
        page.get_by_role("button", name="Example 4").wait_for()
        yield page, elsewhere
