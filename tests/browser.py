"""A real browser, and what every report must hold to in it."""

import contextlib
import re
import shutil
from pathlib import Path

from tests.helpers import tune

_SCREENS = [
    {"viewport": {"width": 360, "height": 800}, "has_touch": True, "is_mobile": True},
    {"viewport": {"width": 1400, "height": 1000}},
]
# Each chart that draws nothing, and each text that leaves its chart.
_FAULTS = """() => [...document.querySelectorAll("[data-figure]")].flatMap(chart => {
    const frame = chart.getBoundingClientRect(), boxOf = part => part.getBoundingClientRect();
    const marks = [...chart.querySelectorAll(".plot .point, .overplot .point, .js-line")].map(boxOf);
    const hasRoom = boxOf(chart.querySelector(".nsewdrag")).width > 100;
    const isDrawn = hasRoom && marks.some(box => box.width + box.height > 2);
    const texts = [...chart.querySelectorAll("text")].filter(text => text.textContent.trim() && boxOf(text).width);
    const outside = texts.filter(text => boxOf(text).left < frame.left - 1 || boxOf(text).right > frame.right + 1);
    const faults = [...(isDrawn ? [] : ["blank"]), ...outside.map(text => text.textContent)];
    return faults.map(each => `${chart.id}: ${each}`);
})"""
_CUT_OFF = """() => [...document.querySelectorAll(".scroll")]
    .filter(table => table.scrollWidth > table.clientWidth + 1).map(table => table.innerText)"""


@contextlib.contextmanager
def browser_page(**screen):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"])
        page = browser.new_page(**screen or _SCREENS[1])
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
        yield page
        browser.close()


def check_report(folder="."):
    """Of the latest study there, on a phone and on a desktop. Without Chromium it is only written."""
    file = Path(folder, "checked.html").absolute()
    tune("report", "-o", file, cwd=folder)
    for screen in _SCREENS if shutil.which("chromium") else ():
        with browser_page(**screen) as page:
            page.goto(file.as_uri())
            page.wait_for_selector("#progress .xtick text")
            assert page.evaluate(_FAULTS) == []
            assert page.evaluate("document.documentElement.scrollWidth") <= screen["viewport"]["width"]
            assert page.evaluate(_CUT_OFF) == [], page.evaluate(_CUT_OFF)
            assert page.locator("#work").bounding_box()["y"] < 400
            if screen.get("has_touch"):
                assert _swiped_over_a_chart(page) > 50


def _swiped_over_a_chart(page):
    """How far the page has moved."""
    page.evaluate("document.getElementById('progress').scrollIntoView({block: 'center'})")
    before, touch = page.evaluate("scrollY"), page.context.new_cdp_session(page)
    for kind, y in [("touchStart", 380), *(("touchMove", y) for y in range(400, 560, 20)), ("touchEnd", None)]:
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 220, "y": y}] if y else []})
    return before - page.evaluate("scrollY")
