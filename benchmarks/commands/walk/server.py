"""The page of `walk`, and the requests that it makes. Steps run one at a time, in the order that they come."""

import base64
import io
import ipaddress
import re
import secrets
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from aiohttp import web
from PIL import Image
from torch import Tensor

from memops import MemopsError

from ...datasets import video
from ..players import Player
from .session import FENCE, Moment, Walk, on_map

MOST_WALKS = 4
"""A further walk ends the one that has been idle longest."""
_MOST_REQUEST_BYTES = 1024
_LARGEST_SEED = 10**9
_TRAIL = 200
_KEYS = re.compile(r"[a-z]+(\+[a-z]+)*")
_VIDEO_ZOOM = 4
_FOLDER = Path(__file__).parent
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
}

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def _png(picture: Tensor) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(picture.numpy()).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _shown(moment: Moment) -> dict[str, Any]:
    picture = f"data:image/png;base64,{base64.b64encode(_png(moment.picture)).decode()}"
    return {"picture": picture, "at": on_map(moment.c2w), "inUse": moment.in_use}


def _download(name: str, content: bytes, kind: str) -> web.Response:
    return web.Response(
        body=content, content_type=kind, headers={"Content-Disposition": f"attachment; filename={name}"}
    )


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _guard(host: str) -> Any:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        """Refuse other sites. One may point a name of its own at this machine, so only known names are served."""
        name = request.url.host or ""
        if name not in ("localhost", host) and not _is_address(name):
            raise web.HTTPForbidden(text="This walk is not served under that name.")
        is_foreign = request.headers.get("Origin", f"http://{request.host}") != f"http://{request.host}"
        is_foreign |= request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
        if is_foreign and request.path != "/":
            raise web.HTTPForbidden(text="Other sites cannot use this walk.")
        try:
            response = await handler(request)
        except MemopsError as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        response.headers.update(_HEADERS)
        return response

    return guard


async def _field(request: web.Request, name: str, kind: type) -> Any:
    try:
        value = (await request.json())[name]
    except (ValueError, LookupError, TypeError, RecursionError):
        value = None
    if type(value) is not kind:
        raise MemopsError(f"expected a JSON object whose '{name}' is of type {kind.__name__}")
    return value


class Walks:
    """The walks in progress, each under a name that cannot be guessed."""

    def __init__(self, players: Sequence[Player]) -> None:
        self.players = players
        self.open: OrderedDict[str, Walk] = OrderedDict()

    def _find(self, request: web.Request) -> Walk:
        name = request.match_info["name"]
        if name not in self.open:
            raise web.HTTPGone(text="This walk has ended.")
        self.open.move_to_end(name)
        return self.open[name]

    def _described(self, name: str) -> web.Response:
        walk = self.open[name]
        described = {
            "name": name,
            "models": [player.name for player in walk.players],
            "fps": float(walk.fps),
            "walls": walk.room.walls[:, ::2].tolist(),
            "crates": walk.room.crates[:, :, ::2].tolist(),
            "fence": FENCE,
            "context": [on_map(c2w) for c2w in walk.context_path],
            "trail": [on_map(moment.c2w) for moment in list(walk.moments)[-_TRAIL:]],
            "frames": walk.frames,
            "moment": _shown(walk.moments[-1]),
        }
        return web.json_response(described)

    async def begin(self, request: web.Request) -> web.Response:
        seed = await _field(request, "seed", int)
        if not 0 <= seed <= _LARGEST_SEED:
            raise MemopsError(f"a room's number is from 0 to {_LARGEST_SEED}")
        if len(self.open) == MOST_WALKS:
            self.open.popitem(last=False)
        name = secrets.token_urlsafe()
        self.open[name] = Walk(self.players, seed)
        return self._described(name)

    async def resume(self, request: web.Request) -> web.Response:
        self._find(request)
        return self._described(request.match_info["name"])

    async def step(self, request: web.Request) -> web.Response:
        keys = await _field(request, "keys", str)
        if not _KEYS.fullmatch(keys):
            raise MemopsError("keys are joined by +, as in w+left")
        return web.json_response([_shown(moment) for moment in self._find(request).step(keys)])

    async def video(self, request: web.Request) -> web.Response:
        walk = self._find(request)
        zoomed = (
            moment.picture.repeat_interleave(_VIDEO_ZOOM, 0).repeat_interleave(_VIDEO_ZOOM, 1)
            for moment in walk.moments
        )
        with TemporaryDirectory() as scratch:
            video.write(Path(scratch, "walk.mp4"), zoomed, walk.fps, preview=True)
            return _download("walk.mp4", Path(scratch, "walk.mp4").read_bytes(), "video/mp4")

    async def path(self, request: web.Request) -> web.Response:
        text = io.StringIO()
        np.savetxt(text, [moment.c2w.flatten() for moment in self._find(request).moments], fmt="%.9g")
        return _download("walk-path.txt", text.getvalue().encode(), "text/plain")

    async def start_frame(self, request: web.Request) -> web.Response:
        walk = self._find(request)
        return _download("walk-start.png", _png(walk.moments[0].picture[:, : walk.size[1]]), "image/png")


def _file(name: str) -> Handler:
    async def send(_: web.Request) -> web.StreamResponse:
        return web.FileResponse(_FOLDER / name)

    return send


def application(players: Sequence[Player], host: str) -> web.Application:
    """Build the server, which answers to addresses, to localhost, and to the name `host`."""
    walks = Walks(players)
    app = web.Application(middlewares=[_guard(host)], client_max_size=_MOST_REQUEST_BYTES)
    app.add_routes(
        [
            web.get("/", _file("page.html")),
            web.get("/page.css", _file("page.css")),
            web.get("/page.js", _file("page.js")),
            web.post("/walks", walks.begin),
            web.get("/walks/{name}", walks.resume),
            web.post("/walks/{name}/step", walks.step),
            web.get("/walks/{name}/video", walks.video),
            web.get("/walks/{name}/path", walks.path),
            web.get("/walks/{name}/start", walks.start_frame),
        ]
    )
    return app
