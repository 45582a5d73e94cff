"""The tests of simulated/test_report.py that need real processes."""

import os
import shutil
import urllib.request
from pathlib import Path

import mxnet as mx
import pytest

from raymx.callbacks import RayMetrics
from raymx.report.page import write_report
from tests.support import eventually, nets, require
from tests.support.nets import at_step, local
from tests.support.simulation import Cluster

X, y = nets.blobs()

HOSTILE = "<img src=x onerror=\"document.title='owned'\">"
QUIET = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture
def browser(tmp_path):
    from selenium import webdriver

    require(shutil.which("chromium") and shutil.which("chromedriver"), "needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for argument in [*QUIET, f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(argument)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def test_the_report_of_a_run_with_failures_and_a_resume(browser, tmp_path):
    folder = tmp_path / "<b>run"
    metrics = ["acc", mx.metric.CrossEntropy(name=HOSTILE)]
    for num_epoch, step in ((3, 4), (6, 20)):
        cluster = Cluster([2])
        crash = at_step(step, lambda cluster=cluster: cluster.board.crash("worker-0"))
        cluster.trainer(nets.mlp(), workers=2, checkpoint=folder).fit(
            X, y, num_epoch=num_epoch, batch_size=10, eval_data=(X, y), eval_metric=metrics, callbacks=crash
        )
        with open(folder / "events.jsonl", "a") as journal:
            journal.write('{"event": "Ste')  # As a kill would leave it.
    write_report(folder)
    browser.get((folder / "report.html").as_uri())

    def find(selector):
        return browser.find_elements("css selector", selector)

    assert [each.get_attribute("aria-label") for each in find("svg")] == [
        "accuracy",
        HOSTILE,
        "Rows a second",
        "Workers",
    ]
    assert (
        all(each.size["width"] > 100 for each in find("path.line"))
        and len(find("svg")[0].find_elements("css selector", "circle")) == 12
    )
    assert (
        len(find("path.failure")) == 4
        and [each.text.split()[2:4] for each in find("tr.MemberLost")] == [["lost", "worker-0"]] * 2
    )
    assert find("h1")[0].text.endswith("<b>run") and not find("img, b, script, link") and browser.title != "owned"
    assert find("#advice")[0].text.startswith("More workers") and len(find(".bar div")) == 6


@pytest.mark.slow
def test_gauges_reach_rays_metrics_endpoint():
    import ray

    ray.init(include_dashboard=False, log_to_driver=False, _system_config={"metrics_report_interval_ms": 500})
    try:
        local(nets.mlp()).fit(X, y, num_epoch=3, callbacks=RayMetrics("mine"))
        url = f"http://127.0.0.1:{ray.nodes()[0]['MetricsExportPort']}"
        token = (Path.home() / ".ray/auth_token").read_text().strip()
        request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})

        def served():
            try:
                lines = (
                    urllib.request.build_opener(urllib.request.ProxyHandler({}))
                    .open(request)
                    .read()
                    .decode()
                    .splitlines()
                )
            except OSError:
                return []
            return [line for line in lines if line.startswith("ray_raymx_epoch{") and 'run="mine"' in line]

        assert eventually(served, 60)[0].endswith(" 2.0")
    finally:
        ray.shutdown()
