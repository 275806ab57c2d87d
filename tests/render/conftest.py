import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

import oracle
from tests.render.browser import Page
from tests.render.subjects import abs_form


@pytest.fixture(scope="session")
def kinked():
    """torch and the `abs` form of bce_with_logits."""
    return oracle.compare("bce_with_logits", abs_form, backend="torch", dtype=["float32", "bfloat16"])


@pytest.fixture(scope="session")
def swept():
    return oracle.sweep("bce_with_logits", abs_form, dtype="float16", set={"target": 0}, resume=False)


@pytest.fixture(scope="module")
def browser():
    if (program := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH; install it to test the page")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page. None may log anything, or ask for anything but itself."""
    path, pages = tmp_path / "page.html", []

    def open_page(text, width=1280):
        path.write_text(text, "utf-8")
        pages.append(Page(browser, path, width))
        return pages[-1]

    yield open_page
    for page in pages:
        page.tab.context.close()
        assert (page.requests, page.complaints) == ([path.as_uri()], [])
