"""Reading reports, serving apps on loopback, and opening both in Chromium."""

import contextlib
import json
import os
import re
import shutil
import threading

import pytest

MARKUP = "</script><img src=x onerror=alert(1)>&amp;{{7*7}}"
PATIENCE = 120  # seconds

_CHROMIUM_NAMES = ("chromium", "chromium-browser", "google-chrome")
_OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def report_data(path):
    """What a report's script reads."""
    return json.loads(re.search(r'id="data">(.*?)</script>', path.read_text("utf-8"))[1])


@contextlib.contextmanager
def serving(app, port=0):
    """The app's URL, on a loopback port, by default a free one."""
    import uvicorn

    from pipelines.server import listen, url_of

    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with listen("127.0.0.1", port) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield url_of(listener)
        finally:
            server.should_exit = True
            thread.join(PATIENCE)


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    program = next(filter(None, map(shutil.which, _CHROMIUM_NAMES)), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on the PATH")
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_OFFLINE_FLAGS)
        yield browser
        browser.close()


@contextlib.contextmanager
def visit(browser, url, tolerated="responded with a status", **options):
    """A page that must raise no error, open no dialog and ask for nothing from elsewhere.

    With no `url` it is blank, and may go to any server on loopback.
    """
    faults = []

    def on_request(request):
        if not request.url.startswith((url or "http://127.0.0.1:", "data:")):
            faults.append(request.url)

    def on_console(message):
        if message.type == "error" and tolerated not in message.text:
            faults.append(message.text)

    with browser.new_context(**options) as context:
        page = context.new_page()
        page.set_default_timeout(1000 * PATIENCE)
        page.on("request", on_request)
        page.on("console", on_console)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.goto(url or "about:blank")
        yield page
    assert not faults
