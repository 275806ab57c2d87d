import os
import shutil

import pytest

import oracle
from tests.render.browser import Browser
from tests.render.subjects import abs_overload


@pytest.fixture(scope="session")
def kinked():
    """torch and the `abs` form of bce_with_logits."""
    return oracle.compare("bce_with_logits", abs_overload, backend="torch", dtype=["float32", "bfloat16"])


@pytest.fixture(scope="session")
def swept():
    return oracle.sweep("bce_with_logits", abs_overload, dtype="float16", set={"target": 0}, resume=False)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if (program := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH; install it to test the page")
    started = Browser(program, tmp_path_factory.mktemp("chromium"))
    yield started
    started.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page. None may log an error, or ask for anything but itself."""
    path = tmp_path / "page.html"

    def open_page(text, **size):
        path.write_text(text, "utf-8")
        browser.open(path, **size)
        return browser

    yield open_page
    browser.run("0")
    assert [each["request"]["url"] for each in browser.seen("Network.requestWillBeSent")] == [path.as_uri()]
    assert browser.seen("Runtime.exceptionThrown") == browser.seen("Log.entryAdded") == []
