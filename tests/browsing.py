"""A real Chromium for the page's tests, its benchmark and its picture."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

WIDE = {"width": 1440, "height": 900}
NARROW = {"width": 375, "height": 740}
MISSING = "the page's tests need Chromium on PATH"
# Playwright itself turns off the rest of what Chromium would fetch by itself.
QUIET = ["--disable-gpu", "--disable-quic"]


def find_chromium():
    programs = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    return next(filter(None, programs), None)


@contextmanager
def chromium():
    """The machine's own, since Playwright's would be a download."""
    program = find_chromium()
    assert program, MISSING
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        try:
            yield browser
        finally:
            browser.close()
