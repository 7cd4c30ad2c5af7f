"""A real browser that can reach no network."""

import contextlib
import shutil

from needs import require
from playwright.sync_api import expect, sync_playwright

_PATIENCE = 120_000  # Milliseconds: a busy machine must not fail a test.
_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@contextlib.contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    require(path, "needs chromium")
    expect.set_options(timeout=_PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_QUIET)


@contextlib.contextmanager
def visiting(browser, path, **options):
    """The page in a file. Fails if it logs anything, opens a dialog or makes another request."""
    with browser.new_context(offline=True, **options) as context:
        context.set_default_timeout(_PATIENCE)
        page, complaints, requests = context.new_page(), [], []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda complaint: complaints.append(complaint))
        context.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        yield page
        assert not complaints
        assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
