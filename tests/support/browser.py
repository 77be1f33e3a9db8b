"""Headless Chromium, and a page of the viewer as a reader uses it."""

import json
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright


def find_chromium():
    return next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=["--disable-gpu", "--disable-quic"])
        try:
            yield browser
        finally:
            browser.close()


class Reader:
    """Acts on a Playwright page or frame."""

    def __init__(self, page):
        self.page = page

    def box(self, title):
        return self.page.locator(f".box[aria-label={json.dumps(title, ensure_ascii=False)}]").first

    def titles(self, state=""):
        return self.page.locator(f".box{state} > .title").all_text_contents()

    def shapes(self):
        return self.page.locator(".label").all_text_contents()

    def text(self, selector):
        return self.page.locator(selector).inner_text()

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def click(self, title, part=".title"):
        self.press("Fit")
        self.box(title).locator(part).click()

    def toggle(self, title):
        self.click(title, ".chevron")

    def set_size(self, name, value):
        self.page.get_by_role("textbox", name=name, exact=True).fill(str(value))

    def find(self, text):
        field = self.page.get_by_role("searchbox")
        field.fill(text)
        field.press("Enter")

    def number(self, selector):
        """The exact value behind a rounded figure."""
        return int(self.page.locator(selector).get_attribute("title").split(" =")[0].replace(",", ""))
