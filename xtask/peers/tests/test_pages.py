"""What a person sees of a job: its page and its report in a real browser, and its terminal."""

import csv
import os
import pty
import re
import subprocess
import termios
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
from playwright.sync_api import expect
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from federation import free_port
from pages import visit

TAG = "<script>window.ran = 1</script>"
NAME = '<img src=x onerror="window.ran = 1">'
SITES = ["basel", "oslo", "porto"]
# A site trains a round only once the test has allowed it.
TRAINER = f"""
import os, sys, time
import fedferry.client as flare

flare.init()
site = flare.get_site_name()
while model := flare.receive():
    meta = {{"NUM_STEPS_CURRENT_ROUND": len(site)}}
    if flare.is_evaluate():
        scores = {{"accuracy": [0.5, 0.75, 0.625][min(model.current_round, 2)], {TAG!r}: 1, "=1+1": "@x;-y"}}
        flare.send(flare.FLModel(metrics=scores, meta=meta))
        continue
    while not os.path.exists(f"{{sys.argv[1]}}/allow-{{model.current_round}}"):
        time.sleep(0.02)
    for step in range(400):
        flare.log({TAG!r}, 1000 if step == 123 else 1, global_step=400 * model.current_round + step)
    flare.send(flare.FLModel(params=model.params, meta=meta))
"""


@pytest.fixture
def job(studio):
    studio.write(TRAINER, name=NAME, rounds=7, sites=SITES, min_sites=2)
    return studio


def check_is_text_and_fits(page):
    expect(page.locator("h1")).to_have_text(NAME)
    expect(page.locator("#logged figcaption")).to_contain_text(TAG)
    assert page.locator("main script, main img").count() == 0 and page.evaluate("window.ran") is None
    # One value in 400 is a spike, and the axis must reach it.
    expect(page.locator("#logged svg text", has_text="1000").first).to_be_visible()
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_page_follows_a_job_and_the_report_tells_how_it_ended(job, browser):
    flags = [f"--server=127.0.0.1:{free_port()}", "--sites", ",".join(SITES), "--no-approval"]
    assert job.start("provision", "kits", *flags).wait() == 0
    for policy in job.root.glob("kits/*/local/policy.toml"):
        policy.write_text(policy.read_text() + 'metric_kinds = ["text"]\n')
    # Beyond loopback, so that the page needs its token for each update too.
    flags = ["--out=out", "--monitor=0.0.0.0:0"]
    serve = job.start("serve", "kits/server", "job.toml", *flags, stderr=subprocess.PIPE, text=True)
    url = re.search(r"http://\S+", serve.stderr.readline())[0].replace("0.0.0.0", "127.0.0.1")
    assert "listening" in serve.stderr.readline()
    page = visit(browser, url)
    row = page.locator("#now tr", has_text="porto")
    expect(row).to_contain_text("away: it has not joined")

    sites = [job.start("site", f"kits/{site}") for site in SITES]
    job.allow(2)
    expect(page.locator(".headline")).to_contain_text(re.compile(r"Round 2 \(3 of 7\): training for .* left"))
    expect(row).to_contain_text("training for")
    expect(page.locator("#best")).to_contain_text("after round 1, counting from 0. Its accuracy is 0.75")
    expect(page.locator("#evaluation figure").first.locator("g > text")).to_have_text([*SITES, "weighted mean"])
    expect(page.locator("#time")).to_contain_text("Slowest site")
    check_is_text_and_fits(page)
    metrics = build_opener(ProxyHandler({})).open(url.replace("/?", "/metrics?")).read().decode()
    samples = {it.name: it.value for family in text_string_to_metric_families(metrics) for it in family.samples}
    manual = (Path(__file__).parents[3] / "docs/reference/output.md").read_text()
    assert samples["fedferry_best_value"] == 0.75 and all(f"`{name[9:]}`" in manual for name in samples)

    sites[2].terminate()
    expect(row).to_contain_text("away: the site is shutting down")
    job.allow(7)
    warning = "porto was left out of 5 of its 7 rounds, so the model has learnt little from its data. It has 36%"
    assert warning in serve.communicate(timeout=120)[1] and serve.returncode == 0
    expect(page.locator(".headline")).to_have_text("Finished, after 7 rounds")
    expect(page.locator("#report")).to_contain_text(str(job.root / "out/report.html"))
    assert all(it.startswith(url.split("?")[0]) for it in page.requested)

    page.close()
    report = (job.root / "out/report.html").as_uri()
    page = visit(browser, report)
    check_is_text_and_fits(page)
    expect(page.locator(".headline")).to_contain_text("Finished after 7 rounds with 3 sites")
    expect(page.locator("#warnings")).to_contain_text(warning)
    expect(page.locator("#attendance tr", has_text="porto").locator("td")).to_have_text(["2 of 7", "5", "36%", "0–1"])
    expect(page.locator("#attendance")).to_contain_text(
        "porto was last left out for this cause: the site is shutting down"
    )
    assert page.requested == [report]
    paper = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(paper)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(paper) != light
    page.emulate_media(media="print")
    assert page.evaluate(paper) == light

    assert job.start("report", "out", "--csv", "scores.csv").wait() == 0
    first = next(csv.DictReader((job.root / "scores.csv").open()))
    assert (first["site"], first[TAG], first["'=1+1"], first["accuracy"]) == ("basel", "1", "'@x;'-y", "0.5")


def test_a_terminal_shows_each_site_s_state_and_the_time_left(job):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 160))
    job.allow(1)
    run = job.start("run", "job.toml", "--out=out", stderr=theirs)
    os.close(theirs)
    shown = b""
    while not re.search(rb"(?s)round 1 \(2 of 7\): training for [^\n]*left.*oslo   training for.*best so far", shown):
        shown += os.read(ours, 4096)
    job.allow(7)
    with pytest.raises(OSError):  # once the last process has let go of the terminal
        while True:
            shown += os.read(ours, 4096)
    assert run.wait(60) == 0 and b"round 6 (7 of 7): 3 sites" in shown
