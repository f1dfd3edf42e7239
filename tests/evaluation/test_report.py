"""The report, in a real browser."""

import json
import os
import shutil
import zlib

import numpy as np
import pytest
from selenium import webdriver

from isotrope.corpus import Entity, Graph
from isotrope.evaluation.report import render_report
from isotrope.evaluation.sources import Embedder
from isotrope.evaluation.suite import run_suite
from isotrope.evaluation.tasks import EVERYTHING, Tasks
from isotrope.evaluation.verdict import compared

MARKUP = """"'><img src=x onerror="document.title='ran'"></table>{{ 7 * 7 }} $\\x$"""


@pytest.fixture(scope="module")
def browser():
    driver = shutil.which("chromedriver")
    if driver is None:
        pytest.skip("needs Chromium and chromedriver")
    options = webdriver.ChromeOptions()
    quiet = ("background-networking", "component-update", "sync", "quic", "gpu")
    for flag in ("headless", "no-first-run", *(f"disable-{name}" for name in quiet)):
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as running:
        yield running


@pytest.fixture(scope="module")
def models(scattered, unit):
    types = ("支付服务", MARKUP)
    entities = [
        Entity(str(n), f"订单网关 {n}", MARKUP, (f"{MARKUP} 别名 {n}",), types[n % 2])
        for n in range(80)
    ]
    tasks = Tasks(Graph("g", entities, []), EVERYTHING)

    def measured(cone):
        def embed(texts):
            return unit(np.vstack([scattered(zlib.crc32(t.encode()), 1) for t in texts]) + cone)

        return run_suite(Embedder(embed), tasks)

    before = measured(1)
    return {MARKUP: before, "微调": compared(measured(0), before, MARKUP)}


@pytest.fixture(scope="module")
def page(browser, models, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    path.write_text(render_report(models, MARKUP), encoding="utf-8")
    browser.get(path.as_uri())
    return lambda expression: browser.execute_script(f"return {expression}")


def texts(page, selector):
    return page(f"[...document.querySelectorAll('{selector}')].map(each => each.textContent)")


def test_every_chart_is_drawn_and_nothing_is_fetched(page, browser):
    assert page("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 6
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    urls = {e["params"]["request"]["url"] for e in events if e["method"].endswith("WillBeSent")}
    assert {url for url in urls if not url.startswith("data:")} == {browser.current_url}
    assert browser.get_log("browser") == []


def test_users_text_stays_text(page, models):
    assert page("document.title") == "Isotrope: 微调"
    assert {"支付服务", MARKUP, "微调"} <= set(texts(page, ".key li"))
    worst = models["微调"].sights.misses[0]
    assert texts(page, "details[open] td")[:3] == list(worst[:3])
    assert MARKUP in texts(page, "#verdict")[0]


def test_the_table_has_the_scores(page, models):
    rows = [" ".join(row.split()) for row in texts(page, "#scores tr")]
    (row,) = (row for row in rows if row.startswith("MRR"))
    for figure in (model.figures["linking.mrr"] for model in models.values()):
        assert "{:.3f} {:.3f} to {:.3f}".format(figure.value, *figure.interval) in row
    assert any("no relations" in reason for reason in texts(page, "#left-out li"))


def test_it_fits_a_phone(page, browser):
    metrics = {"width": 375, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    assert page("document.documentElement.scrollWidth") <= 375
