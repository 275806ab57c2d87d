"""A page in a headless browser, with the few questions that the tests ask of it."""


class Page:
    def __init__(self, browser, path, width):
        context = browser.new_context(viewport={"width": width, "height": 900})
        if browser.browser_type.name == "chromium":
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

    def click(self, selector):
        """Click the first match as a user would, and let the page answer."""
        self.tab.locator(selector).first.click()
        self.run("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def visible(self, selector):
        """The text of each element that matches and is shown."""
        shown = "all => all.filter(each => each.checkVisibility()).map(each => each.textContent)"
        return self.tab.locator(selector).evaluate_all(shown)
