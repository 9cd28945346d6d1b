"""The page in a real browser."""

from dataclasses import replace

import chromium
import numpy as np
import pytest
import view_fixtures as made
from agent_logs import episode, learning_run, moe_run, write_run
from chromium import PHONE, playwright, plot, point_at, step_ranges

from whyrl.doctor.audit.analysis import audit_episodes
from whyrl.doctor.audit.episodes import EpisodeReader
from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.logs import read
from whyrl.doctor.report.page import render_audit, render_page

pytestmark, browser = chromium.MARKS, chromium.browser


@pytest.fixture
def open_page(browser, tmp_path):
    """Every page must also load with no error, and ask for nothing but itself."""
    file, errors, pages = tmp_path / "report.html", [], []

    def open_page(*cases, width=1280, scheme="light", html=None, scripts=True, **device):
        file.write_text(html or render_page(*map(list, zip(*cases, strict=True))), encoding="utf-8")
        device = device or {"viewport": {"width": width, "height": 1000}}
        page = browser.new_page(offline=True, color_scheme=scheme, java_script_enabled=scripts, **device)
        pages.append(page)
        page.set_default_timeout(120_000)
        page.on("pageerror", errors.append)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("request", lambda request: request.url != file.as_uri() and errors.append(request.url))
        page.goto(file.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert errors == []


def test_the_charts_mark_onsets_nan_and_eval_error_and_zoom_together(open_page):
    page = open_page(made.broken())
    assert plot(page, "entropy").evaluate("p => p.layout.shapes.map(shape => shape.x0)") == [58, 60]
    assert plot(page, "grad_norm").evaluate("p => p.data.at(-1).x") == [100]
    assert plot(page, "eval/heldout").locator(".errorbar").count() == 4
    half_width = plot(page, "eval/heldout").evaluate("p => p.data[0].error_y.array[1]")
    assert half_width == pytest.approx(0.096, abs=0.001)  # 50 of 100

    box = plot(page, "reward").bounding_box()
    page.mouse.move(box["x"] + 150, box["y"] + 80)
    playwright.expect(page.locator(".readout").nth(1)).to_contain_text("step")
    page.mouse.down()
    page.mouse.move(box["x"] + 250, box["y"] + 80, steps=3)
    page.mouse.up()
    playwright.expect(page.locator("#to")).not_to_have_value("120")
    ((first, last),) = step_ranges(page)
    assert 1 < first < last < 120

    page.locator(".goto").first.click()
    assert step_ranges(page) == {(48, 72)}
    plot(page, "reward").dblclick()
    playwright.expect(page.locator("#to")).to_have_value("120")

    page.locator("#to").fill("50")
    page.keyboard.press("Enter")
    assert step_ranges(page) == {(1, 50)}
    assert plot(page, "entropy").evaluate("p => p.layout.yaxis.range[1]") < 1  # the explosion is out of view
    page.locator(".log").first.click()
    assert plot(page, "reward").evaluate("p => p.layout.yaxis.type") == "log"

    for box, typed, expected in (("#from", "80", (80, 120)), ("#to", "20", (1, 20)), ("#from", "500", (119, 120))):
        page.locator(box).fill(typed)  # It passes the other end.
        page.keyboard.press("Enter")
        assert step_ranges(page) == {expected}


def test_values_are_exact_by_touch_and_by_key_and_neither_a_cliff_nor_a_negative_value_is_hidden(open_page):
    run, diagnosis = made.healthy(steps=600)
    cliff, lengths = np.where(np.arange(600) < 300, -0.1, -900.0), 1_234_000.0 + np.arange(1, 601)
    run = replace(run, signals={"reward": made.signal(cliff), "response_length": made.signal(lengths)})
    page = open_page((run, diagnosis), **PHONE)
    reading = page.locator(".readout").nth(1)
    plot(page, "reward").focus()
    for key, step in (("End", 600), ("ArrowLeft", 599), ("PageUp", 589), ("Home", 1)):
        page.keyboard.press(key)
        assert reading.inner_text() == f"step {step}: {1_234_000 + step}"

    is_smoothed = "p => p.data.some(trace => trace.name === 'smoothed')"
    assert plot(page, "reward").evaluate(is_smoothed)
    page.evaluate("zoomTo(290, 310)")
    assert not plot(page, "reward").evaluate(is_smoothed)
    page.touchscreen.tap(*point_at(page, "reward", 305))
    playwright.expect(reading).to_have_text("step 305: 1234305")

    page.locator(".log").first.tap()
    heights, (low, high) = plot(page, "reward").evaluate("p => [p.data[0].y, p.layout.yaxis.range]")
    assert low < heights[-1] < heights[0] < high and (high - heights[0]) / (high - low) > 0.1


def test_a_watched_page_reloads_keeps_its_zoom_and_shows_when_it_is_stale(open_page, tmp_path, monkeypatch):
    page = open_page(html=render_page(*zip(made.healthy()), is_watched=True))
    page.evaluate("zoomTo(20, 40)")
    assert page.title().startswith("healthy")
    monkeypatch.setattr("whyrl.doctor.report.page.STALE_SECONDS", -1)
    (tmp_path / "report.html").write_text(render_page(*zip(made.broken()), is_watched=True), encoding="utf-8")
    with page.expect_navigation(wait_until="load"), page.expect_event("load"):
        page.evaluate("reloadIfIdle()")
    assert page.title().startswith("out of date · broken") and step_ranges(page) == {(20, 40)}
    page.evaluate("zoomTo(500, 600)")  # as when a longer run has started over
    assert page.locator("#to").input_value() == "120"


def test_runs_are_overlaid_and_can_be_hidden_and_their_markup_stays_text_on_a_dark_phone(open_page):
    page = open_page(made.marked_up(), made.healthy(), made.empty(), width=360, scheme="dark")
    page.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")
    assert page.evaluate("window.ran") is None
    assert page.locator("img, main script").count() == 0
    assert page.locator(".sample pre").first.text_content() == made.MARKUP.replace("\x1b", "\\x1b")
    assert page.locator(".plot:not(.js-plotly-plot)").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(17, 19, 23)"

    colours = "p => new Set(p.data.filter(trace => trace.line).map(trace => trace.line.color)).size"
    assert plot(page, "reward").evaluate(colours) == 2
    assert "train.lr" in page.locator("#differences tbody th").all_inner_texts()
    assert "Cause (90%)" in page.locator(".runs td").nth(1).inner_text()
    assert page.locator("header .scroll").evaluate("box => box.scrollWidth === box.clientWidth")
    page.get_by_role("button", name="run-b").click()
    assert plot(page, "reward").evaluate(colours) == 1


def test_a_run_with_no_signals_still_gets_its_verdict(open_page):
    assert open_page(made.empty()).locator(".badge").text_content() == "inconclusive"


def case(folder):
    (run,) = read(folder)
    return run, diagnose_run(run)


def test_an_agents_report_has_its_audit_and_whole_episodes(open_page, tmp_path):
    page = open_page(case(learning_run(tmp_path / "run")), scripts=False)  # Plotly is slow, and draws none of this
    searched = page.locator(".measures tr", has=page.get_by_role("img", name="searched over training", exact=True))
    assert "rose" in searched.inner_text() and searched.locator("polyline").bounding_box()["height"] > 15
    assert page.locator(".stack > div").count() == 12
    assert page.locator(".examples[open] .went-wrong meter").first.get_attribute("value") == "0.15"
    assert page.locator(".samples .transcript").count() == 6 and page.locator(".sample").count() == 0
    assert "born in Lima" in page.locator(".samples .result").first.inner_text()


@pytest.mark.parametrize("alone", [True, False])
def test_markup_in_an_episode_stays_text(open_page, tmp_path, alone):
    text = '">' + made.MARKUP
    calls = [(text, text, text), ("search", {text: text}, text, text)]
    extra = {"failure": text, "patch": f"@@ 1 @@\n-{text}\n+{text}\n", "verifier": {"turns": [0.5], "wrong_turn": 1}}
    odd = {"extra": extra, "behaviours": {text: 1}, "answer": text, "stop": text, "tools": []}
    steps = {at: [episode(at, 0, 0.0, calls, text, **odd), episode(at, 1, None, error=text)] for at in (1, 2)}
    folder = write_run(tmp_path / "<img src=x>", steps)
    page = open_page(
        case(folder), width=360, scheme="dark", html=alone and render_audit(audit_episodes(EpisodeReader.at(folder)))
    )
    page.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")
    assert page.evaluate("window.ran") is None and page.locator("img, main script").count() == 0
    shown = text.replace("\x1b", "\\x1b")
    for kind in ("call", "result", "error", "model", "patch"):
        assert shown in page.locator(f".entry.{kind} pre").first.text_content()
    assert page.locator(".patch .added").first.text_content() == f"+{shown}\n"
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_heat_map_changes_metric_reads_out_a_cell_and_zooms_with_the_charts(open_page, tmp_path):
    page = open_page(case(moe_run(tmp_path / "run", [1, 3, 5], 40)))
    heat = page.get_by_role("img", name="Routing by layer and step")
    assert heat.evaluate("p => p.layout.yaxis.ticktext") == [1, 3, 5]
    assert heat.evaluate("p => p.data[0].z[0][0]") == pytest.approx(2, rel=0.1)
    page.get_by_label("flips", exact=True).check()
    assert heat.evaluate("p => p.data[0].z[2].at(-1)") == pytest.approx(0.02, rel=0.1)
    assert "top expert changes" in page.locator(".meaning").inner_text()
    page.locator("#from").fill("30")
    page.keyboard.press("Enter")
    assert heat.evaluate("p => p.layout.xaxis.range") == [30, 40]
    heat.scroll_into_view_if_needed()
    area = heat.locator(".nsewdrag").bounding_box()
    page.mouse.move(area["x"] + area["width"] / 2, area["y"] + 5)
    playwright.expect(page.locator(".layers .readout")).to_contain_text("layer 5, step 35: 0.0")
    heat.focus()
    page.keyboard.press("ArrowDown")
    page.keyboard.press("ArrowRight")
    assert page.locator(".layers .readout").inner_text().startswith("layer 3, step 36: 0.0")
