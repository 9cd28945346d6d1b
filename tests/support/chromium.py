"""A real browser for the tests of the pages. Importing this skips a module where Playwright is missing."""

import shutil

import pytest

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
MARKS = [pytest.mark.slow, pytest.mark.skipif(CHROMIUM is None, reason="no chromium on PATH")]
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def browser():
    playwright.expect.set_options(timeout=60_000)  # a busy machine is no failure
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


def plot(page, signal):
    return page.get_by_role("img", name=f"{signal} by step", exact=True)


def point_at(page, signal, step):
    """Return the position of a step in the viewport, halfway up the signal's chart."""
    chart = plot(page, signal)
    chart.scroll_into_view_if_needed()
    area, (first, last) = chart.locator(".nsewdrag").bounding_box(), chart.evaluate("p => p.layout.xaxis.range")
    return area["x"] + area["width"] * (step - first) / (last - first), area["y"] + area["height"] / 2


def step_ranges(page):
    ranges = page.locator(".plot.js-plotly-plot").evaluate_all("all => all.map(p => p.layout.xaxis.range)")
    return set(map(tuple, ranges))
