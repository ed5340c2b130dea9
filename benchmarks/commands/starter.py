"""Train a model that ships with the package again."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from memops import Frames, seeds
from memops.causal.model import CausalConfig, CausalModel
from memops.causal.sampler import FewSteps
from memops.config import Choice, structure
from memops.scale import Ruler

from ..datasets.base import TRAIN
from ..datasets.clip import Clip
from ..support.progress import bar, track
from ..training import causal
from .api import load_clips, train

MEMORY_RECIPE = {"train.steps": 1600, "world.train_clips": 1000}
"""What both memories' starters change in the `cpu` preset."""

CAUSAL = CausalConfig(
    backbone={
        "width": 64,
        "ffn_width": 128,
        "heads": 2,
        "layers": 3,
        "patch": 4,
        "freq_width": 32,
        "text_width": 0,
        "prediction": "clean",
    },
    codec=Choice("thumbnail"),
    size=(48, 64),
    fps=24,
    block=2,
    budget=4,
    pace=0.2,
    sampler=FewSteps(steps=1),
)
"""The sizes of the `cpu` preset's models."""


def _encoded(model: CausalModel, clip: Clip) -> Frames:
    latents = torch.stack(list(model.codec.encode(clip.pixels())))
    ruler = Ruler(model.config.pace).after(clip.cameras)
    return Frames(latents[None].half(), ruler.cameras(clip.cameras))


def train_causal(out: Path, settings: Mapping[str, Any]) -> CausalModel:
    """Train `starter:causal` on the suite's training clips, and save it to `out`. `settings` change its recipe."""
    recipe = structure(settings, causal.CausalTraining, "the recipe")
    out.mkdir(parents=True, exist_ok=True)  # so that a folder which cannot be made costs no training
    with seeds.seeded(recipe.seed, "backbone"):
        model = CausalModel(CAUSAL)
    clips = load_clips("suite", TRAIN, preset="cpu", settings={"world.train_clips": recipe.clips})
    encoded = [_encoded(model, clip) for clip in track(clips, "encoding")]
    with bar("training", recipe.steps) as report:
        causal.train(model, encoded, recipe, report)
    model.save_pretrained(out)
    return model


def train_memory(name: str, out: Path, settings: Mapping[str, Any]) -> None:
    """Train the starter of a memory as a run on `room` would, for longer, and copy its checkpoint to `out`.

    The run is kept beside `out` until it is done, so that a stopped command goes on.
    """
    work = out.with_name(f"{out.name}-training")
    train(name, settings=MEMORY_RECIPE | dict(settings), out=work)
    (checkpoint,) = work.glob("rows/*/seed-*/checkpoint")
    shutil.copytree(checkpoint, out, dirs_exist_ok=True)
    shutil.rmtree(work)
