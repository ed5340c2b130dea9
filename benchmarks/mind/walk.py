"""Serve a page in which a person walks through a room, beside the models."""

import importlib.util
import socket
import webbrowser
from argparse import ArgumentParser, Namespace

import torch

from memops import MemopsError

from ..commands.walk import STARTERS, load_players
from ..planning.plan import load_plugins
from ..planning.request import Request
from ..support.messages import log
from . import flags

_THIS_MACHINE = "127.0.0.1"
_LAST_PORT = 65535


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    about = f"may be repeated (default: {' and '.join(STARTERS)})"
    add("--checkpoint", action="append", default=[], metavar="DIR|HUB_ID", help=about)
    flags.add_rows(parser, "--policy", "cache policies, on starter:causal or a causal --checkpoint", every="")
    add("--host", default=_THIS_MACHINE, metavar="ADDRESS", help="to listen on (default: this machine alone)")
    add("--port", type=int, default=0, metavar="N", help="default: a free one")
    add("--no-browser", action="store_true", help="only print the page's address")
    flags.add_plugins(parser)


def main(args: Namespace) -> int:
    if importlib.util.find_spec("aiohttp") is None:
        raise MemopsError("walk needs a package that is not installed. Run: pip install '.[walk]'")
    if not 0 <= args.port <= _LAST_PORT:
        raise MemopsError(f"--port must be from 0 to {_LAST_PORT}, not {args.port}")
    from aiohttp import web

    from ..commands.walk.server import application

    request = Request(plugin=args.plugin, policy=args.policy)
    load_plugins(request)
    torch.set_num_threads(1)  # such small models run no faster on more, and the browser needs a core
    app = application(load_players(args.checkpoint, request.policy), args.host)
    try:
        listening = socket.create_server((args.host, args.port))
    except OSError as error:
        raise MemopsError(f"cannot listen on {args.host}:{args.port} ({error.strerror}). Try another --port.") from None
    if args.host not in (_THIS_MACHINE, "localhost"):
        log.warning(f"anyone who can reach {args.host} can use this walk")
    address = "http://{}:{}/".format(*listening.getsockname())
    print(f"Walk at {address} and stop with Ctrl-C", flush=True)
    if not args.no_browser:
        webbrowser.open(address)
    web.run_app(app, sock=listening, print=None, access_log=None)
    return 0
