"""Merging, and the page."""

import csv
import json
import shutil
from statistics import median

import lean
import pytest
import torch
from helpers import QUICK, errors, mind, results

from benchmarks.evaluation.timing import count_flops
from benchmarks.report import page as report_page

MARKUP = "<script>alert(1)<b>_a_&|%"


@pytest.fixture(scope="module")
def run(exported, tmp_path_factory):
    """Two memories, on clips whose names and caption are markup and a formula."""
    root = shutil.copytree(exported, tmp_path_factory.mktemp("report") / MARKUP)
    for clip, name in zip(sorted(root.glob("1st_data/test/mem_test/*")), (MARKUP, "=1+1")):
        records = json.loads((clip / "action.json").read_text())
        (clip / "action.json").write_text(json.dumps(records | {"caption": "</p><img src=x onerror=alert(2)>"}))
        clip.rename(clip.with_name(name))
    with lean.with_extras():
        assert mind("--data", root, "--memory", "uniform,recent", *QUICK, "--out", root / "run") == 0
    return root / "run"


def test_runs_merge_unless_their_protocols_differ(run, tmp_path, capsys):
    for name, more in (("seed", ["--seed", 1]), ("horizon", ["--horizon", 2])):
        assert mind("--data", run.parent, "--memory", "recent", *QUICK, *more, "--out", tmp_path / name) == 0
    assert mind("report", run, tmp_path / "seed", "--out", tmp_path / "merged") == 0
    found = [(row["name"], row["seed"]) for row in results(tmp_path / "merged")["rows"]]
    assert len(found) == 8 and {("recent", 0), ("recent", 1), ("uniform", 0)} <= set(found)
    assert mind("report", run, tmp_path / "horizon", "--out", tmp_path / "mixed") == 2
    assert "horizon: None → 2" in errors(capsys)[0]


def test_a_baseline_is_a_flag_of_run_and_of_report_and_must_be_a_row(run, tmp_path, capsys):
    assert mind("report", run, "--baseline", "warp", "--out", tmp_path / "report") == 0
    assert "Memory test, minus warp" in (tmp_path / "report/tables.md").read_text(encoding="utf-8")
    assert mind("report", run, "--baseline", "unifrom", "--out", tmp_path / "report") == 2
    assert mind("--memory", "uniform", *QUICK, "--baseline", "unifrom", "--out", tmp_path / "run") == 2
    assert errors(capsys) == ["error: --baseline: no row is named 'unifrom'. Did you mean 'uniform'?"] * 2
    assert not (tmp_path / "run/rows").exists()


def test_a_chunk_is_timed_over_repeats_and_its_flops_are_counted(run):
    cost = results(run)["rows"][0]["cost"]
    low, high = cost["chunk_quartiles"]
    notes = [json.loads(path.read_text()) for path in run.glob("rows/uniform/seed-0/notes/mem_test/*.json")]
    (repeats,) = [[repeat["seconds"] for repeat in clip["repeats"]] for clip in notes if "repeats" in clip]
    assert len(repeats) >= 3 and low <= cost["chunk_seconds"] == pytest.approx(median(repeats)) and low < high
    # In two denoising steps, 48 noisy tokens pass through one layer's self-attention and feed-forward matrices.
    least = 2 * 48 * 2 * (4 * 64 * 64 + 2 * 64 * 128)
    assert least < cost["chunk_flops"] < 10 * least


def test_flops_are_two_for_each_multiplication():
    q, layer = torch.ones(1, 2, 5, 8), torch.nn.Linear(8, 3)
    with torch.no_grad():
        assert count_flops(lambda: layer(q)) == 2 * 10 * 8 * 3
        assert count_flops(lambda: torch.nn.functional.scaled_dot_product_attention(q, q, q)) == 2 * 2 * 2 * 5 * 5 * 8


def test_past_a_limit_of_bytes_the_page_leaves_out_later_clips_but_never_the_first(run, tmp_path, monkeypatch):
    """benchmarks/speed/test_scale.py measures the page of 30 rows of 200 long clips."""
    assert report_page._MEDIA_BYTES < 10e6
    videos = (run / "report.html").read_text(encoding="utf-8").count("<video")
    monkeypatch.setattr(report_page, "_MEDIA_BYTES", 1)
    assert mind("report", run, "--out", tmp_path) == 0
    assert (videos, (tmp_path / "report.html").read_text(encoding="utf-8").count("<video")) == (2 * 8, 8)


def test_text_stays_text(run):
    with (run / "clips.csv").open(encoding="utf-8", newline="") as file:
        assert {row["clip"] for row in csv.DictReader(file) if row["test"] == "mem_test"} == {MARKUP, "'=1+1"}
    assert r"&lt;script>alert(1)&lt;b>\_a\_&amp;\|%" in (run / "tables.md").read_text(encoding="utf-8")
    assert r"\textgreater{}\_a\_\&\textbar{}\%" in (run / "tables.tex").read_text(encoding="utf-8")


def eventually(page, elements, condition):
    return any(page.wait_for_timeout(100) or elements.evaluate_all(condition) for _ in range(300))


def copied(page, selector):
    select = "node => { getSelection().selectAllChildren(node); return getSelection().toString(); }"
    return page.locator(selector).first.evaluate(select)


def step_through_frames(page):
    """The clips have four frames after a mark of ten, at eight a second."""

    def on_show(frame):
        videos = page.locator(".player [data-clip]:not([hidden]) video")
        same = f"all => all.every(v => v.paused && !v.seeking && Math.floor(8 * v.currentTime) == {frame - 10})"
        return eventually(page, videos, same) and page.inner_text("output") == f"frame {frame} of 13"

    page.get_by_label("Frame", exact=True).fill("1")
    assert on_show(11)
    for button, frame in (("on", 12), ("on", 13), ("on", 13), ("back", 12)):
        page.get_by_label(f"One frame {button}").click()
        assert on_show(frame)
    page.select_option("select", index=0)
    assert on_show(10) and page.get_by_label("Frame", exact=True).input_value() == "0"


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
        page.locator(".player").scroll_into_view_if_needed()
        for number in (0, 1):
            page.select_option("select", index=number)
            videos = page.locator(f"[data-clip='{number}'] video")
            played = "all => all.every(video => video.played.length && video.videoWidth)"
            assert videos.count() == 8
            assert eventually(page, videos, played)
        step_through_frames(page)
        assert page.locator("option").all_inner_texts() == [MARKUP, "=1+1"]
        assert "<img src=x onerror=alert(2)>" in page.locator("body").text_content()
        assert page.locator("img").evaluate_all("all => all.length > 4 && all.every(image => image.naturalWidth)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert "not measured here" in page.inner_text("aside")
        assert page.locator(".sheet img").evaluate_all("all => all.every(image => image.width == image.naturalWidth)")
        assert len({len(line.split("\t")) for line in copied(page, "table").strip().splitlines()}) == 1
        links = page.locator("a:not([href^='#'])").evaluate_all("all => all.map(link => link.getAttribute('href'))")
        assert {"tables.csv", "charts/psnr.pdf"} <= set(links) and all((run / link).is_file() for link in links)

        page.select_option("select", index=1)
        page.goto("about:blank")
        page.go_back()
        on_show = page.locator(".player [data-clip]:not([hidden])").get_attribute("data-clip")
        assert int(on_show) == page.locator("select").evaluate("picker => picker.selectedIndex")
        page.locator("aside").scroll_into_view_if_needed()
        assert eventually(page, page.locator("video"), "all => all.every(video => video.paused)")
    assert faults == []
