"""Helpers that drive the dashboard and read its charts."""

import shutil

from playwright.sync_api import expect

from tests.support import require

PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}
TWO_FRAMES = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
_PIXEL = """(plot, [x, y]) => {
    const box = plot.querySelector(".nsewdrag").getBoundingClientRect();
    const share = ({ range: [from, to] }, value) => (value - from) / (to - from);
    return [box.left + box.width * share(plot.layout.xaxis, x), box.bottom - box.height * share(plot.layout.yaxis, y)];
}"""


class Browser:
    """Headless Chromium. `faults` collects page errors, requests to other hosts, and URLs that hold the token."""

    def __init__(self, playwright):
        chromium = shutil.which("chromium")
        require(chromium, "Chromium is not installed")
        self._chromium = playwright.chromium.launch(executable_path=chromium)
        self.faults = []

    def open(self, url, token, address="", **device):
        """Open the dashboard at an address, and sign in if there is a token."""
        page = self._chromium.new_page(**device)
        page.on("pageerror", lambda error: self.faults.append(error.stack))
        page.on("request", lambda asked: self._check(asked.url, url, token))
        page.goto(f"{url}/#/{address}")
        if token:
            sign_in(page, token)
        return page

    def _check(self, asked, url, token):
        if not asked.removeprefix("blob:").startswith(url) or (token and token in asked):
            self.faults.append(asked)


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def press(page, name):
    button(page, name).click()


def section(page, name):
    return page.locator("section", has=page.get_by_role("heading", name=name, exact=True))


def chart(page, name):
    """Wait until the named chart has been drawn, and return its plot."""
    plot = section(page, name).locator(".plot")
    expect(plot.locator(".main-svg").first).to_be_visible()
    return plot


def drawn(page, name):
    """Return the name, x and y of each trace of the named chart."""
    return chart(page, name).evaluate("plot => plot.data.map(({name, x, y}) => ({name, x, y}))")


def pixel(page, name, x, y):
    """Scroll the named chart into view, and return the screen position of a data point."""
    plot = chart(page, name)
    plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
    return plot.evaluate(_PIXEL, [x, y])


def until(page, condition, seconds=60):
    """Poll `condition` until it returns something true, and return that."""
    for _ in range(10 * seconds):
        if found := condition():
            return found
        page.wait_for_timeout(100)
    raise AssertionError("the page never got there")


def hold(page, pattern):
    """Hold back the next matching request. Calling the result waits for that request and returns its route."""
    held = []
    page.route(pattern, lambda route: held.append(route), times=1)
    return lambda: until(page, lambda: held)[0]


def tab_to(page, target):
    """Move the focus to `target` with the Tab key alone."""
    expect(target).to_be_visible()
    for _ in range(150):
        if target.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    raise AssertionError("the keyboard cannot reach it")
