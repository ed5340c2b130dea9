"""Any program as a world model: memops writes the image and the path, runs it, and reads its video."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
from torch import Tensor

from memops import MemopsError
from memops.config import local
from memops.errors import suggest

from ...datasets.predictions import open_prediction
from .. import programs
from .base import Shot, VideoModel
from .forms import IMAGE, FormConfig, Inputs

_PLACEHOLDER = re.compile(r"\{([A-Za-z_]+)\}")
_OUTPUTS = ("out", "out_folder")
_PLACEHOLDERS = ("image", "path", "inputs", "caption", "frames", "height", "width", "fps", "seed", *_OUTPUTS)
_SHELL_SYNTAX = ("&&", "||", "|", ";", ">", ">>", "<", "2>&1")
_LOG_LINES, _LOG_CHARACTERS = 5, 600


@attrs.frozen
class CommandConfig(FormConfig):
    run: str = attrs.field(default="", metadata={"verbatim": True})
    """The program and its arguments, with placeholders such as {image}, {path} and {out}. No shell reads it."""
    folder: str = local(".")
    """The folder that it runs in."""
    weights: str | None = None
    """A folder of its weights, so that new ones make new videos. Files that `run` names are watched anyway."""
    label: str = "command"
    """What tables call it."""
    timeout: float = attrs.field(default=4 * 3600.0, validator=attrs.validators.gt(0), metadata={"local": True})
    """The seconds that one video may take."""


def _words(line: str) -> list[str]:
    """Split a command line as a shell would, and check it."""
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise MemopsError(f"run: {str(error).lower()} in {line!r:.80}") from None
    used = set(_PLACEHOLDER.findall(line))
    if unknown := used - set(_PLACEHOLDERS):
        raise MemopsError(f"run: {{{min(unknown)}}} is not a placeholder. {suggest(min(unknown), _PLACEHOLDERS)}")
    if not used.intersection(_OUTPUTS):
        raise MemopsError(
            "run must say where the video goes, with {out} or {out_folder}, as in "
            "run=python generate.py --image {image} --poses {path} --save {out}"
        )
    if syntax := set(words).intersection(_SHELL_SYNTAX):
        raise MemopsError(f"run: no shell reads it, so '{min(syntax)}' would not work. Put the steps in a script.")
    return words


def _from_home(word: str) -> str:
    return str(Path(word).expanduser()) if word.startswith("~/") else word


def _is_script(program: Path) -> bool:
    with program.open("rb") as file:
        return file.read(2) == b"#!"


def _end_of(log: Path) -> str:
    lines = [line.strip() for line in log.read_text(encoding="utf-8", errors="replace").splitlines() if line.strip()]
    ending = " / ".join(lines[-_LOG_LINES:])[-_LOG_CHARACTERS:]
    return f"Its log, {log}, " + (f"ends: {ending}" if ending else "is empty.")


class Command(VideoModel):
    """Runs a command for each video, in its own environment.

    `run` is split into words first, and its placeholders are filled in afterwards, so a caption is always one argument.
    To set a variable, begin with `env NAME=VALUE`. The program sees every GPU that memops does. If it fails, times out
    or writes too few frames, the error quotes its log, and its inputs are kept. The placeholders:

    - `{image}`, `{caption}` and `{seed}` are the start image's file, its caption, and a seed for this clip.
    - `{path}` is the camera path, as the form has it, and `{inputs}` the folder of all inputs.
    - `{frames}`, `{height}`, `{width}` and `{fps}` describe the video to make, with its start image.
    - `{out}` is the `.mp4` to write. `{out_folder}` takes one `.mp4` of any name, or an image a frame.

    The forms:

    - `plain` is a folder with `poses.npy` [F, 4, 4], `intrinsics.npy` [F, 4] in the image's pixels, `actions.npy` [F,
      4], and `context.mp4` if `context_frames` is over 1. The video has the clip's size, rate and length.
    - `lingbot` is a folder with `poses.npy` and `intrinsics.npy`, for 4k + 1 frames of 832×480 at 16 fps.
    - `worldplay` is `pose.json`, with a pose for every fourth frame, for 16k - 3 frames of 832×480 at 24 fps.
    """

    Config = CommandConfig

    def __init__(self, config: Any = None) -> None:
        super().__init__(config)
        self.inputs = inputs = Inputs(self.config)
        self.size, self.fps, self.lengths = inputs.size, inputs.fps, inputs.lengths
        self.context_frames, self.label = inputs.context_frames, self.config.label
        self.folder = Path(self.config.folder).expanduser().absolute()
        if not self.folder.is_dir():
            raise MemopsError(f"{self.config.folder}: no such folder to run the command in")
        program, *arguments = _words(self.config.run)
        self.words = [self._found(program), *(_from_home(word) for word in arguments)]

    def _found(self, program: str) -> str:
        place = str(self.folder / _from_home(program)) if "/" in program else program
        return programs.find(place, "Begin run with the Python of the model's own environment, or with a script.")

    def weights(self) -> list[str | Path]:
        """List the files that the command names, but not an interpreter, whose updates change no video."""
        program, *arguments = self.words
        named = [self.folder / word.rpartition("=")[2] for word in arguments]
        files: list[str | Path] = [path for path in named if os.path.isfile(path)]  # noqa: PTH113 (Path's may raise)
        if _is_script(Path(program)):
            files.append(program)
        if self.config.weights:
            files.append(self.folder / _from_home(self.config.weights))
        return files

    def _filled(self, shot: Shot, out: Path) -> list[str]:
        """Write the shot's files, and put them in the words. Each word stays one argument, whatever a caption holds."""
        values = {
            "image": shot.folder / IMAGE,
            "path": self.inputs.write(shot),
            "inputs": shot.folder,
            "caption": shot.caption,
            "frames": len(shot),
            "height": shot.size[0],
            "width": shot.size[1],
            "fps": f"{shot.fps:g}",
            "seed": shot.seed,
            "out": out / "video.mp4",
            "out_folder": out,
        }
        return [_PLACEHOLDER.sub(lambda match: str(values[match[1]]), word) for word in self.words]

    def generate(self, shot: Shot) -> Iterator[Tensor]:
        out, log, timeout = shot.folder / "out", shot.folder / "log.txt", self.config.timeout
        out.mkdir()
        status = programs.run(self._filled(shot, out), folder=self.folder, log=log, timeout=timeout)
        try:
            if status is None:
                raise MemopsError(f"the command was stopped after {timeout:g} s. Raise its timeout if it needs longer.")
            if status:
                ending = f"failed with status {status}" if status > 0 else f"was killed by signal {-status}"
                raise MemopsError(f"the command {ending}.")
            if not any(out.iterdir()):
                raise MemopsError(f"the command wrote no video in {out}.")
            made = open_prediction(out)
            if made.info.frames != len(shot):
                raise MemopsError(
                    f"the command wrote {made.info.frames} frames, and was asked for {len(shot)} with the context. "
                    "Pass it {frames}, and set step and most_frames to the lengths that it can make."
                )
            yield from made.frames(0, len(shot))
        except MemopsError as error:
            raise MemopsError(f"{error} {_end_of(log)}") from None
