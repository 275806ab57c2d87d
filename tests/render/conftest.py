import contextlib
import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

import oracle
from tests.render.browser import ChromiumPage, FirefoxPage
from tests.render.subjects import abs_form


@pytest.fixture(scope="session")
def kinked():
    """torch and the `abs` form of bce_with_logits."""
    return oracle.compare("bce_with_logits", abs_form, backend="torch", dtype=["float32", "bfloat16"])


@pytest.fixture(scope="session")
def swept():
    return oracle.sweep("bce_with_logits", abs_form, dtype="float16", set={"target": 0}, resume=False)


def program(*names):
    """The path of a browser. Without it the test is skipped, but in CI it fails."""
    if (found := next(filter(None, map(shutil.which, names)), None)) is None:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"{names[0]} is not on PATH; install it to test the page")
    return found


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    page = FirefoxPage(program("firefox-esr", "firefox"), tmp_path_factory.mktemp("profile"))
    with contextlib.closing(page):
        page.connect()
        yield page


@pytest.fixture(params=["chromium", "firefox"])
def show_in_each(request, tmp_path):
    """Opens a page in each browser in turn."""
    if request.param == "chromium":
        return request.getfixturevalue("show")
    page = request.getfixturevalue("firefox")

    def open_page(text):
        (tmp_path / "page.html").write_text(text, "utf-8")
        page.open(tmp_path / "page.html")
        return page

    return open_page


@pytest.fixture(scope="module")
def browser():
    path = program("chromium", "chromium-browser")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page. None may log anything, or ask for anything but itself."""
    path, pages = tmp_path / "page.html", []

    def open_page(text, width=1280):
        path.write_text(text, "utf-8")
        pages.append(ChromiumPage(browser, path, width))
        return pages[-1]

    yield open_page
    for page in pages:
        page.tab.context.close()
        assert (page.requests, page.complaints) == ([path.as_uri()], [])
