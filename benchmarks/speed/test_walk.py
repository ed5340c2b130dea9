"""`walk`, through its server and without a browser: frames a second, and whether a long walk slows or grows."""

import asyncio
import itertools
import statistics
import time
from collections.abc import Callable

import psutil
import pytest
import torch
from aiohttp import ClientSession
from aiohttp.test_utils import TestServer

from benchmarks.commands.walk import STARTERS, load_players
from benchmarks.commands.walk.server import application

STEPS, WINDOW, WARM = 5000, 500, 600
"""A walk's store of frames is full after `WARM` steps. Windows of steps are compared from there on."""
KEYS = ["left", "w+left", "w", "right", "s+right", "a", "left", "left", "d"]


async def _walk(checkpoint: str) -> tuple[list[float], list[int]]:
    """Return each step's frames a second, and the process's bytes after it."""
    rates, sizes, process = [], [], psutil.Process()
    app = application(load_players([checkpoint]), "127.0.0.1")
    # Not aiohttp's TestClient, which keeps every response and would be measured as growth.
    async with TestServer(app) as server, ClientSession(server.make_url("/")) as client:
        name = (await (await client.post("/walks", json={"seed": 0})).json())["name"]
        for keys in itertools.islice(itertools.cycle(KEYS), STEPS):
            began = time.perf_counter()
            frames = await (await client.post(f"/walks/{name}/step", json={"keys": keys})).json()
            rates.append(len(frames) / (time.perf_counter() - began))
            sizes.append(process.memory_info().rss)
    return rates, sizes


@pytest.mark.parametrize("checkpoint", STARTERS)
def test_a_long_walk(checkpoint: str, figure: Callable[[str], None]) -> None:
    torch.set_num_threads(1)
    rates, sizes = asyncio.run(_walk(checkpoint))
    early, late = (statistics.harmonic_mean(window) for window in (rates[WARM : WARM + WINDOW], rates[-WINDOW:]))
    figure(
        f"walk, {checkpoint}: {early:.0f} frames a second; after {STEPS:,} steps, {late / early:.2f}× that speed "
        f"and {sizes[-1] / sizes[WARM + WINDOW]:.2f}× the memory"
    )
