"""The system's Chromium, headless, and a page that tells what went wrong in it."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"]
        )
        try:
            yield browser
        finally:
            browser.close()


class Console:
    """`options` are Playwright's, for a browser context."""

    def __init__(self, browser, gateway_url, key=None, **options):
        credentials = {"username": "anyone", "password": key} if key else None
        options = {"viewport": {"width": 1360, "height": 900}, "http_credentials": credentials} | options
        self.url = f"{gateway_url}/console"
        self.page = browser.new_context(**options).new_page()
        self.page.set_default_timeout(60_000)
        self.requests, self.errors = [], []
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on("console", lambda said: said.type == "error" and self.errors.append(said.text))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.page.context.close()

    def open(self, query=""):
        self.page.goto(self.url + query)
        return self.drawn()

    def drawn(self):
        self.page.locator("main[aria-busy=false]").wait_for()
        return self

    def text(self, selector):
        return " ".join(self.page.locator(selector).inner_text().split())

    def rows(self, panel):
        """A table's rows, each by its columns' titles."""
        titles = self.page.locator(f"{panel} th").all_text_contents()
        cells = self.page.locator(f"{panel} tbody > tr:first-child > td").all_text_contents()
        return [
            dict(zip(titles, cells[start : start + len(titles)], strict=True))
            for start in range(0, len(cells), len(titles) or 1)
        ]

    def tiles(self):
        labels, values = (
            self.page.locator(f"#totals {part}").all_text_contents() for part in ("dt", ".value")
        )
        return dict(zip(labels, values, strict=True))

    def bars(self, panel):
        """The height of each bar's parts as drawn, in pixels."""
        return self.page.locator(f"{panel} .bar").evaluate_all(
            """bars => bars.map(bar => Object.fromEntries(
                [...bar.querySelectorAll("rect")].map(part => [part.classList[0], part.getBBox().height])))"""
        )
