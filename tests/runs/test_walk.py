"""`walk`: the session, the server on this machine, and the page in a real browser."""

import asyncio
import json
import shutil
import threading
import urllib.error
import urllib.request

import numpy as np
import pytest
import torch
from helpers import errors, mind

from benchmarks.commands.walk import load_players, session
from benchmarks.commands.walk.session import Walk
from benchmarks.datasets import video
from memops import harness
from memops.files.state import size_in_bytes

web = pytest.importorskip("aiohttp.web", reason="needs the extra `walk`")


@pytest.fixture(scope="module")
def starters():
    return load_players()


@pytest.fixture(scope="module")
def address(starters):
    from benchmarks.commands.walk.server import application

    loop, runner = asyncio.new_event_loop(), web.AppRunner(application(starters, "127.0.0.1"))
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()


def ask(url, body=None, **headers):
    """The status and the content."""
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, data, headers)) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def test_after_turning_away_and_back_a_memory_shows_the_room_and_a_window_does_not():
    walk = Walk(load_players(["starter:context-as-memory"], ["window"]))
    for keys in ["left"] * 5 + ["right"] * 5:
        last = walk.step(keys)[-1]
    truth, remembered, windowed = last.picture.float().chunk(3, 1)
    np.testing.assert_allclose(last.c2w, walk.moments[0].c2w, atol=1e-9)
    assert 3 * (remembered - truth).square().mean() < (windowed - truth).square().mean()
    assert last.in_use[1] == [session.on_map(moment.c2w) for moment in list(walk.moments)[-6:-2]]


def test_the_walker_stays_inside_the_fence_and_what_a_walk_holds_is_bounded(monkeypatch):
    monkeypatch.setattr(session, "SAVED_FRAMES", 10)
    monkeypatch.setattr(session, "_MOST_GENERATED", 20)
    walk, sizes = Walk(load_players(["starter:context-as-memory"])), []
    for _ in range(30):
        last = walk.step("w+up")[-1]
        sizes.append(size_in_bytes(walk.players[0].rollout.state))
    assert session.FENCE - 0.2 < np.hypot(last.c2w[0, 3], last.c2w[2, 3]) <= session.FENCE
    assert np.degrees(np.arcsin(-last.c2w[1, 2])) == pytest.approx(15)
    assert len(walk.moments) == 10 and max(sizes[20:]) == max(sizes[:20])


@pytest.mark.parametrize(
    "headers", [{"Origin": "http://other.example"}, {"Sec-Fetch-Site": "cross-site"}, {"Host": "other.example"}]
)
def test_other_sites_are_refused(address, headers):
    assert ask(f"{address}/walks", {"seed": 0}, **headers)[0] == 403
    assert ask(f"{address}/walks", {"seed": 0}, Origin=address)[0] == 200


def test_a_visitor_can_make_it_hold_only_so_much(address):
    names = [json.loads(ask(f"{address}/walks", {"seed": seed})[1])["name"] for seed in range(5)]
    assert [ask(f"{address}/walks/{name}")[0] for name in names] == [410, 200, 200, 200, 200]
    step = f"{address}/walks/{names[-1]}/step"
    bodies = [{"keys": "w*99999"}, {"keys": "jump"}, {"keys": 3}, b"{", [], {"keys": "w" * 2000}]
    assert [ask(step, body)[0] for body in bodies] == [400, 400, 400, 400, 400, 413]
    assert ask(f"{address}/walks", {"seed": -1})[0] == 400 and ask(step, {"keys": "w+left"})[0] == 200


def test_bad_flags_get_their_cause(address, capsys):
    assert mind("walk", "--checkpoint", "starter:gim", "--port", address.rpartition(":")[2]) == 2
    assert "Try another --port" in errors(capsys)[0]
    assert mind("walk", "--checkpoint", "starter:gmi") == 2 and "Did you mean 'gim'" in errors(capsys)[0]


def test_a_person_steers_saves_reloads_and_opens_a_second_tab(address, tmp_path):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import expect, sync_playwright

    def wait_for_frame(page, number):
        expect(page.get_by_role("status")).to_have_text(f"Frame {number}", timeout=60_000)

    def pictures(page):
        return page.locator("#panels canvas").evaluate_all("all => all.map(canvas => canvas.toDataURL())")

    faults = []
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet)
        window = browser.new_context(viewport={"width": 390, "height": 800}, has_touch=True)
        window.on("weberror", lambda fault: faults.append(fault.error))
        (page := window.new_page()).goto(address)
        wait_for_frame(page, 0)
        opening = pictures(page)
        assert page.locator("#panels figcaption").all_inner_texts() == ["The truth", "gim", "context-as-memory"]
        assert page.evaluate("document.documentElement.scrollWidth") <= 390

        page.keyboard.press("ArrowLeft")
        wait_for_frame(page, 2)
        page.get_by_label("Forward").tap()
        wait_for_frame(page, 4)
        steered = pictures(page)
        assert all(now != before for now, before in zip(steered, opening))
        for link in ("video", "path", "first frame"):
            with page.expect_download() as download:
                page.get_by_role("link", name=link).click()
            download.value.save_as(tmp_path / download.value.suggested_filename)

        (second := window.new_page()).goto(address)
        wait_for_frame(second, 0)
        assert pictures(second) == opening
        page.reload()
        wait_for_frame(page, 4)
        assert pictures(page) == steered
    assert faults == [] and video.probe(tmp_path / "walk.mp4").frames == 5

    saved = {"image": tmp_path / "walk-start.png", "path": tmp_path / "walk-path.txt", "format": "matrices"}
    cameras = harness.generate("starter:gim", **saved, axes="opencv", units="m", out=tmp_path / "again.mp4").cameras
    steps = cameras.positions[0].diff(dim=0).norm(dim=1)
    torch.testing.assert_close(steps, torch.tensor([0, 0, 0.2, 0.2], dtype=torch.float64), atol=1e-6, rtol=0)
