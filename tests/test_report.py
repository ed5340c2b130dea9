"""Statistics, merging, and the page."""

import csv
import json
import shutil

import numpy as np
import pytest
import scipy.stats
from helpers import QUICK, errors, mind, results

from benchmarks.report.stats import Bootstrap

MARKUP = "<script>alert(1)<b>_a_&|%"


@pytest.fixture(scope="module")
def run(exported, tmp_path_factory):
    """Two memories, on clips whose names and caption are markup and a formula."""
    root = shutil.copytree(exported, tmp_path_factory.mktemp("report") / MARKUP)
    for clip, name in zip(sorted(root.glob("1st_data/test/mem_test/*")), (MARKUP, "=1+1")):
        records = json.loads((clip / "action.json").read_text())
        (clip / "action.json").write_text(json.dumps(records | {"caption": "</p><img src=x onerror=alert(2)>"}))
        clip.rename(clip.with_name(name))
    assert mind("--data", root, "--memory", "uniform,recent", *QUICK, "--out", root / "run") == 0
    return root / "run"


def test_intervals_match_scipys_and_are_paired():
    rng = np.random.default_rng(0)
    base = rng.normal(20, 3, (1, 40))
    scores = {"a": base, "b": base + rng.normal(0.2, 0.1, 40), "c": base + rng.normal(0.2, 0.1, 40)}
    stats = Bootstrap(scores)
    for found, values in ((stats.interval("a"), base), (stats.interval("b", "a"), scores["b"] - base)):
        low, high = scipy.stats.bootstrap(values, np.mean, method="percentile", rng=rng).confidence_interval
        assert (found.low, found.high) == pytest.approx((low, high), abs=0.05 * (high - low))
    assert stats.winner(["a", "b"], higher=True) == "b" and stats.winner(["a", "b"], higher=False) == "a"
    assert stats.winner(["a", "b", "c"], higher=True) is None


def test_seeds_that_disagree_widen_the_interval_and_few_clips_get_none():
    stats = Bootstrap({"a": np.zeros((1, 20)), "b": np.array([[3.0], [1], [-1]]).repeat(20, 1)})
    assert stats.interval("b", "a").mean == pytest.approx(1) and stats.winner(["a", "b"], True) is None
    assert Bootstrap({"a": np.ones((1, 4))}).interval("a").low is None


def test_runs_merge_unless_their_protocols_differ(run, tmp_path, capsys):
    for name, more in (("seed", ["--seed", 1]), ("horizon", ["--horizon", 2])):
        assert mind("--data", run.parent, "--memory", "recent", *QUICK, *more, "--out", tmp_path / name) == 0
    assert mind("report", run, tmp_path / "seed", "--out", tmp_path / "merged") == 0
    found = [(row["name"], row["seed"]) for row in results(tmp_path / "merged")["rows"]]
    assert len(found) == 8 and {("recent", 0), ("recent", 1), ("uniform", 0)} <= set(found)
    assert mind("report", run, tmp_path / "horizon", "--out", tmp_path / "mixed") == 2
    assert "horizon: None → 2" in errors(capsys)[0]


def test_text_stays_text(run):
    with (run / "clips.csv").open(encoding="utf-8", newline="") as file:
        assert {row["clip"] for row in csv.DictReader(file) if row["test"] == "mem_test"} == {MARKUP, "'=1+1"}
    assert r"&lt;script>alert(1)&lt;b>\_a\_&amp;\|%" in (run / "tables.md").read_text(encoding="utf-8")
    assert r"\textgreater{}\_a\_\&\textbar{}\%" in (run / "tables.tex").read_text(encoding="utf-8")


@pytest.mark.parametrize("width", [1280, 380])
def test_the_page_plays_in_chromium_with_no_network(run, tmp_path, width):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    alone, faults = shutil.copy(run / "report.html", tmp_path), []
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet)
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda fault: faults.append(fault))
        page.on("request", lambda sent: sent.url.startswith(("data:", "file:")) or faults.append(sent.url))
        page.goto(f"file://{alone}")
        for number in (0, 1):
            page.select_option("select", index=number)
            videos = page.locator(f"[data-clip='{number}'] video")
            played = "all => all.every(video => video.played.length && video.videoWidth)"
            assert videos.count() == 8
            assert any(page.wait_for_timeout(100) or videos.evaluate_all(played) for _ in range(200))
        assert page.locator("option").all_inner_texts() == [MARKUP, "=1+1"]
        assert "<img src=x onerror=alert(2)>" in page.locator("body").text_content()
        assert page.locator("img").evaluate_all("all => all.length > 4 && all.every(image => image.naturalWidth)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert "not measured here" in page.inner_text("aside")
    assert faults == []
