"""The command line."""

import importlib
import sys
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Sequence
from pathlib import Path

from memops import MemopsError

from ..datasets import layout
from ..experiment.presets import ABLATIONS, PRESETS
from ..training import stopping

COMMANDS = {
    "run": "train, roll out, score and report (the default)",
    "check": "check data, settings, weights and disk space, and plot each clip's path",
    "score": "score any model's predictions",
    "generate": "turn a checkpoint and one clip into a video",
    "report": "merge runs into one report",
    "list": "show every memory, teacher, objective, backbone, codec and estimator",
    "import": "turn a video or a folder of images, with poses, into a clip",
    "export": "write the built-in world in MIND's layout",
}


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _names(text: str) -> list[str]:
    if not (names := [name.strip() for name in text.split(",") if name.strip()]):
        raise ArgumentTypeError("expected a name")
    return names


def _seeds(text: str) -> list[int]:
    if not all(name.isdecimal() for name in _names(text)):
        raise ArgumentTypeError(f"expected whole numbers such as 0,1,2, not '{text}'")
    return list(dict.fromkeys(map(int, _names(text))))


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number from 1, not '{text}'")
    return int(text)


def _model_flags(parser: ArgumentParser, required: bool) -> None:
    add = parser.add_argument
    add("--checkpoint", required=required, metavar="DIR|HUB_ID", help="ours, or the GIM-World release")
    add("--subfolder", help="of the checkpoint (default: by perspective)")
    add("--revision", help="of the checkpoint on the hub")
    add("--base", metavar="DIR|HUB_ID", help="the pretrained Wan2.1 pipeline")


def _run_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--memory", type=_names, action="extend", default=[], metavar="NAME[:KEY=VALUE][,…]|all", help="default: gim")
    add("--ablation", choices=list(ABLATIONS), action="append", default=[], help="one of the paper's Tables 2-4")
    add("--data", type=_path, metavar="DIR", help="a root in MIND's layout (default: the built-in world)")
    add("--teacher", metavar="NAME")
    add("--backbone", metavar="NAME")
    add("--steps", type=int, metavar="N", help="training steps")
    add("--seed", type=_seeds, default=[0], metavar="N[,N…]")
    add("--swapped", action="store_true", help="also roll each model out with another clip's memory")
    add("--jobs", type=_positive, default=1, metavar="N", help="rows to run side by side, on cores or GPUs")
    add("--out", type=_path, metavar="DIR", help="default: a folder in runs/, named for the settings")
    _model_flags(parser, required=False)


def parser(command: str) -> ArgumentParser:
    others = "; ".join(f"{name}: {about}" for name, about in COMMANDS.items() if name != "run")
    result = ArgumentParser(
        prog="python -m benchmarks.mind" + f" {command}" * (command != "run"),
        description=COMMANDS[command],
        epilog=f"Subcommands, each with its own --help. {others}." if command == "run" else None,
        allow_abbrev=False,
    )
    add = result.add_argument
    if command in ("run", "check"):
        _run_flags(result)
    if command == "import":
        importlib.import_module(".import_", __package__).add_flags(result)
    if command == "score":
        add("--data", type=_path, required=True, metavar="DIR", help="a root in MIND's layout")
        add("--pred", type=_path, required=True, metavar="DIR", help="holds 1st_data/mem_test/CLIP/video.mp4")
        add("--name", help="the row's name (default: the folder's)")
    if command == "generate":
        _model_flags(result, required=True)
        add("--clip", type=_path, required=True, metavar="DIR", help="holds video.mp4 and action.json")
        add("--seed", type=int, default=0, metavar="N")
    if command == "report":
        add("runs", type=_path, nargs="+", metavar="RUN", help="a run's folder, or its results.json")
        add("--out", type=_path, metavar="DIR", help="default, for one run: its own folder")
    if command in ("score", "generate", "export"):
        add("--out", type=_path, required=True, metavar="FILE.mp4|DIR" if command == "generate" else "DIR")
    if command in ("run", "check", "score"):
        add("--metrics", metavar="NAME[,…]", help="of mse, psnr, ssim, lpips, dino, rpe and reprojection")
        add("--estimator", metavar="NAME", help="of poses and depth")
        add("--official-frames", action="store_const", const=True, help="drop the frames that MIND's evaluator drops")
        add("--cache", type=_path, metavar="DIR", help="to share between runs (default: cache, in --out)")
    if command in ("run", "check", "score", "generate"):
        add("--horizon", type=_positive, metavar="FRAMES", help="stop every clip after this many generated frames")
    if command in ("run", "check", "score", "export", "list"):
        add("--preset", choices=list(PRESETS), default="cpu" if command == "list" else None)
    if command in ("run", "check", "score", "generate", "export"):
        add("--perspective", choices=layout.PERSPECTIVES)
        add("--set", action="append", default=[], metavar="KEY=VALUE", help="change a setting, as in memory.stride=4")
        add("--config", type=_path, metavar="FILE", help="settings, as JSON")
    if command in ("run", "check", "score", "generate", "list"):
        add("--plugin", action="append", default=[], metavar="FILE.py|MODULE")
    return result


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0; 1 if a row or a plugin failed; 2 for bad input; 130 if stopped."""
    words = list(sys.argv[1:] if argv is None else argv)
    command = words.pop(0) if words and words[0] in COMMANDS else "run"
    args = parser(command).parse_args(words)
    try:
        with stopping.at_once():
            module = command + "_" * (command == "import")
            return importlib.import_module(f".{module}", __package__).main(args)
    except (MemopsError, OSError) as error:
        print(*(f"error: {line}" for line in str(error).splitlines()), sep="\n", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("stopped. Run the same command again to continue.", file=sys.stderr)
        return 130
