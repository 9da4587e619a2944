"""Pages in a real browser: each ending, a steady page on a phone, gaps in lines, and paper."""

import json
import re
import signal
from urllib.request import ProxyHandler, build_opener

from playwright.sync_api import expect

from pages import PHONE, visit

LONG = "site-of-the-university-hospital-in-the-far-north"
# It trains a round only once the test has allowed it. With the file `fail`, site-1 fails once.
TRAINER = """
import os, random, sys, time
import fedferry.client as flare

flare.init()
site = flare.get_site_name()
while model := flare.receive():
    round = model.current_round
    if flare.is_evaluate():
        accuracy = float("nan") if (site, round) == ("site-2", 2) else round / 10 + 1 / len(site)
        dice = {f"dice_of_organ_{number}": 0.1234 for number in range(ORGANS)}
        flare.send(flare.FLModel(metrics={"accuracy": accuracy} | dice))
        continue
    while not os.path.exists(f"{sys.argv[1]}/allow-{round}"):
        time.sleep(0.05)
    if site == "site-1" and os.path.exists(f"{sys.argv[1]}/fail"):
        os.remove(f"{sys.argv[1]}/fail")
        sys.exit(3)
    for step in range(300):
        for tag in ["loss", "gradient", "rate"]:
            flare.log(tag, random.random(), global_step=300 * round + step)
    flare.send(flare.FLModel(params=model.params))
"""
PLAIN = TRAINER.replace("ORGANS", "0")


def get(url):
    return build_opener(ProxyHandler({})).open(url).read().decode()


def test_the_page_tells_of_a_stop_a_failure_a_restart_and_a_lost_coordinator(studio, browser):
    studio.write(PLAIN, rounds=9, sites=["site-1"])
    studio.allow(1)
    run, url = studio.run_watched()
    page = visit(browser, url)
    expect(page.locator(".headline")).to_contain_text("Round 1")
    run.send_signal(signal.SIGINT)
    expect(page.locator(".headline")).to_have_text("Stopped, after 1 round")
    assert run.wait(60) == 130

    run, url = studio.run_watched("--set=restarts=1")
    page = visit(browser, url)
    expect(page.locator("#now")).to_contain_text(re.compile("resumed after 1 round.*interrupted"))
    (studio.root / "fail").touch()
    studio.allow(2)
    expect(page.locator("#now")).to_contain_text(re.compile("site-1 was restarted 1 time.*status 3"))
    expect(page.locator(".headline")).to_contain_text("Round 2 (3 of 9): training")
    run.kill()
    expect(page.locator("#offline")).to_contain_text(re.compile(r"how the job stood \d+ s ago"))

    run, url = studio.run_watched("--set=deadline=1")
    while (status := json.loads(get(f"{url}/status.json")))["report"] is None:
        pass
    assert (status["state"], status["best"]["round"]) == ("failed", 1) and "deadline" in status["error"]
    assert 'fedferry_job_state{state="failed"} 1' in get(f"{url}/metrics")


def test_a_failed_job_s_page_keeps_its_cause_when_the_coordinator_has_gone(studio, browser):
    studio.write(PLAIN, rounds=2, sites=["site-1"])
    run, url = studio.run_watched()
    page = visit(browser, url)
    (studio.root / "fail").touch()
    studio.allow(1)
    assert run.wait(60) == 1
    page.evaluate("updatedAt -= 60000; showAge()")
    expect(page.locator(".headline")).to_have_text("Failed")
    expect(page.locator("#cause")).to_contain_text("exited with status 3")
    expect(page.locator("#report")).to_contain_text("out/report.html")
    assert not page.locator("#offline").is_visible() and "`" not in page.inner_text("main")


def test_nothing_moves_on_a_phone_and_updates_are_small(studio, browser):
    studio.write(PLAIN, rounds=9, sites=[f"site-{number}" for number in range(1, 13)])
    studio.allow(1)
    _, url = studio.run_watched()
    page = visit(browser, url, viewport=PHONE)
    sizes = []
    page.on("requestfinished", lambda request: sizes.append(request.sizes()["responseBodySize"]))
    expect(page.locator(".headline")).to_contain_text("Round 1 (2 of 9): training")
    expect(page.locator("#logged figure")).to_have_count(3)
    expect(page.locator("#now tbody th").last).to_have_text("site-12")
    chart = page.locator("#logged figure").first
    chart.evaluate("it => it.scrollIntoView()")
    chart.locator("g").first.focus()
    chart.evaluate("""it => {
        getSelection().selectAllChildren(it.querySelector("figcaption"));
        window.tops = [];
        (function look() { tops.push(it.getBoundingClientRect().top); requestAnimationFrame(look); })();
    }""")
    studio.allow(3)
    expect(page.locator("#attendance tbody td").first).to_have_text("3 of 3")
    expect(chart.locator("text", has_text=re.compile("^800$"))).to_be_visible()
    assert page.evaluate("Math.max(...tops) - Math.min(...tops)") <= 1
    assert page.evaluate("[String(getSelection()), document.activeElement.tagName]") == ["gradient", "g"]
    assert 0 < max(sizes) < 24_100


def test_a_report_has_gaps_names_its_lines_and_fits_phone_and_paper(studio, browser):
    studio.write(TRAINER.replace("ORGANS", "11"), rounds=5, sites=["site-10", "site-2", LONG])
    studio.allow(5)
    assert studio.start("run", "job.toml", "--out=out").wait(120) == 0
    page = visit(browser, (studio.root / "out/report.html").as_uri(), viewport=PHONE, has_touch=True, is_mobile=True)
    table = page.locator("#best table").first
    expect(table.locator("tbody th")).to_have_text(["site-2", "site-10", f"{LONG} (worst)", "Weighted mean"])
    number = table.locator("td").first.bounding_box()
    assert number["x"] + number["width"] <= PHONE["width"]

    chart = page.locator("#evaluation figure").first
    pieces = chart.locator("g path[id]").evaluate_all(
        "all => all.map(it => it.getAttribute('d').split('M').length - 1)"
    )
    assert pieces == [2, 1, 1, 1]
    expect(chart).to_contain_text("At a hollow point, the mean is of fewer sites")
    line = chart.locator("g", has_text=LONG)
    expect(line.locator("text")).to_be_hidden()
    line.locator("path[id]").scroll_into_view_if_needed()
    box = line.locator("path[id]").bounding_box()
    page.touchscreen.tap(box["x"] + box["width"] * 0.8, box["y"] + box["height"] * 0.2 + 3)
    expect(line.locator("text")).to_be_visible()

    # A browser shrinks a page that is wider than the paper, and its text with it.
    page = visit(browser, page.url, viewport={"width": round((210 - 2 * 12) / 25.4 * 96), "height": 1000})
    page.emulate_media(media="print")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    sizes = page.locator("main *").evaluate_all("all => all.map(it => parseFloat(getComputedStyle(it).fontSize))")
    assert min(sizes) * 72 / 96 >= 9
