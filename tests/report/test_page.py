"""Tests of a page on two logs, whose titles and names contain markup."""

import base64
import html
import re
import shutil

import pytest
from builders import FIXTURES
from report_runs import (
    DATA,
    RUN,
    SASREC,
    copy_run,
    copy_run_to_dataset,
    create_other_log,
    set_titles,
)

from soda_jax import write_report

MARKUP_TITLE = "</p></script><script>alert(1)</script><img src=x> $\\frac{ {{ 7 * 7 }} &amp; 口紅"
MARKUP_NAME = "<img src=y> $\\frac{$ 口紅"
OFFLINE_BROWSER_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def markup_page(tmp_path_factory):
    """A page on two logs, whose titles, run names and second log's name contain markup."""
    root = tmp_path_factory.mktemp("markup")
    runs = [copy_run(RUN, root / parent / MARKUP_NAME) for parent in "ab"]
    runs.append(copy_run_to_dataset(SASREC, root / "c", create_other_log(), root / MARKUP_NAME))
    for run in runs:
        set_titles(run, MARKUP_TITLE)
    write_report(runs, root / "report.html", data=DATA)
    return root / "report.html"


def test_write_report_has_one_part_per_log(markup_page):
    text = markup_page.read_text()
    _, first, second = html.unescape(text).split("<article")
    assert "3 runs on 2 logs" in text
    assert "<h2><bdi>data</bdi>" in first and "<bdi>c</bdi>" not in first
    assert f"<h2><bdi>{MARKUP_NAME}</bdi>" in second and "<bdi>c</bdi>" in second
    assert f"a/{MARKUP_NAME}" in first and f"a/{MARKUP_NAME}" not in second
    ids = re.findall(r' id="(.*?)"', text)
    assert len(ids) == len(set(ids))
    assert {"accuracy-1", "accuracy-2"} <= set(re.findall('href="#(.*?)"', text)) <= set(ids)


def test_write_report_replaces_earlier_report(markup_page, tmp_path):
    write_report(FIXTURES / "format_1/run", shutil.copy(markup_page, tmp_path))
    text = (tmp_path / "report.html").read_text()
    assert "Loss of the tokenizer" in text and "3 runs" not in text


def test_write_report_escapes_titles_and_names(markup_page):
    text = markup_page.read_text()
    assert "<script" not in text and "<img src=x" not in text and "<img src=y" not in text
    for expected in (MARKUP_TITLE, f"a/{MARKUP_NAME}", f"b/{MARKUP_NAME}"):
        assert f"<bdi>{expected}</bdi>" in html.unescape(text)
    charts = re.findall('base64,(.*?)"', text)
    assert charts and not any(b"frac" in base64.b64decode(chart) for chart in charts)


@pytest.mark.skipif(not shutil.which("chromium"), reason="Needs Chromium")
def test_page_renders_offline_in_narrow_browser(markup_page):
    playwright = pytest.importorskip("playwright.sync_api")
    browser_events, requests = [], []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=OFFLINE_BROWSER_FLAGS
        )
        tab = browser.new_page(viewport={"width": 375, "height": 700})
        for event_name in ("console", "pageerror", "dialog"):
            tab.on(event_name, lambda event: browser_events.append(event))
        tab.on("request", lambda request: requests.append(request.url))
        tab.goto(markup_page.as_uri())

        branch = tab.locator(".tree > details").first
        child = branch.locator("details").first
        leaf = child.locator("p").first
        assert not leaf.is_visible()
        for element in (branch, child):
            element.locator("summary").first.click()
        assert leaf.is_visible() and MARKUP_TITLE in leaf.inner_text()
        assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert tab.evaluate("document.documentElement.scrollWidth") <= 375
    assert not browser_events
    assert [url for url in requests if not url.startswith("data:")] == [markup_page.as_uri()]
