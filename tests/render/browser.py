"""A page in a headless browser, with the few questions that the tests ask of it."""

import json
import socket
import subprocess
import time

_SETTLED = "new Promise(done => setTimeout(() => requestAnimationFrame(() => requestAnimationFrame(done))))"
_ELEMENT = "element-6066-11e4-a52e-4f735466cecf"
_FIREFOX_SETTINGS = {
    # Firefox then picks a free port, and writes it to a file.
    "marionette.port": 0,
    # This lets a test read back what was copied.
    "dom.events.testing.asyncClipboard": True,
}


class _Page:
    def all(self, selector, expression):
        """The value of the expression for `each` element that matches."""
        return self.run(f"[...document.querySelectorAll({json.dumps(selector)})].map(each => {expression})")

    def texts(self, selector):
        return self.all(selector, "each.textContent")

    def visible(self, selector):
        """The text of each element that matches and is shown."""
        return list(filter(None, self.all(selector, "each.checkVisibility() && (each.innerText ?? each.textContent)")))

    def click(self, selector):
        """Click the first match as a user would, and let the page answer."""
        self._click(selector)
        self.run(_SETTLED)


class ChromiumPage(_Page):
    def __init__(self, browser, path, width):
        context = browser.new_context(viewport={"width": width, "height": 900})
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        #: Playwright's own page, for all else.
        self.tab = context.new_page()
        self.requests, self.complaints = [], []
        self.tab.on("request", lambda request: self.requests.append(request.url))
        self.tab.on("pageerror", lambda error: self.complaints.append(error.message))
        self.tab.on("console", lambda message: self.complaints.append(message.text))
        self.tab.goto(path.as_uri())

    def run(self, expression):
        return self.tab.evaluate(expression)

    def _click(self, selector):
        self.tab.locator(selector).first.click()


class FirefoxPage(_Page):
    """Playwright drives only its own build of Firefox. A stock one takes WebDriver's commands over Marionette."""

    def __init__(self, program, profile):
        settings = (f"user_pref({json.dumps(name)}, {json.dumps(value)});" for name, value in _FIREFOX_SETTINGS.items())
        (profile / "user.js").write_text("\n".join(settings))
        command = [program, "--headless", "--marionette", "--no-remote", "--offline", "--profile", profile]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self._port = profile / "MarionetteActivePort"

    def connect(self):
        deadline = time.monotonic() + 120
        while not (self._port.exists() and self._port.read_text()):
            assert self._process.poll() is None and time.monotonic() < deadline, "Firefox did not start"
            time.sleep(0.1)
        with socket.create_connection(("127.0.0.1", int(self._port.read_text())), timeout=120) as connection:
            self._stream = connection.makefile("rwb")
        self._receive()
        self._send("NewSession")
        self._send("SetWindowRect", width=1280, height=900)

    def close(self):
        self._process.terminate()
        self._process.wait()
        if hasattr(self, "_stream"):
            self._stream.close()

    def open(self, path):
        self._send("Navigate", url=path.as_uri())

    def run(self, expression):
        return self._send("ExecuteScript", script=f"return {expression}", args=[])["value"]

    def _click(self, selector):
        self._send(
            "ElementClick", id=self._send("FindElement", using="css selector", value=selector)["value"][_ELEMENT]
        )

    def _send(self, command, **parameters):
        message = json.dumps([0, 0, f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._receive()
        assert error is None, error["message"]
        return result

    def _receive(self):
        """A message is its length, a colon, and JSON."""
        length = b""
        while (character := self._stream.read(1)) not in (b":", b""):
            length += character
        return json.loads(self._stream.read(int(length)))
