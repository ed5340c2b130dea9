"""The settings that suit each built-in data set: by preset, and then by key, as `Dataset.defaults` takes them.

They reach a row only as resolved settings, so editing this file makes no other row stale.
"""

from typing import Any

Defaults = dict[str, dict[str, Any]]


def _small_presets(settings: dict[str, Any]) -> Defaults:
    return {"cpu": settings, "cpu-long": settings}


WORLD: Defaults = {"*": {"model.pace": 0.2}}
"""For every built-in world, in which a key moves the walker 20 cm a frame."""
WALLS = WORLD | _small_presets({"world.context": 120, "world.train_clips": 240}) | {"recall": {"data.rooms": 16}}
GAP = (
    WORLD
    | _small_presets({"world.train_clips": 360})
    | {"recall": {"world.context": 64, "data.gap": 1024, "world.future": 20, "world.test_clips": 16}}
)
CHANGE = WORLD | _small_presets({"world.context": 80, "world.train_clips": 360})
SUITE: Defaults = WORLD | {
    "cpu": {"world.train_clips": 400, "world.test_clips": 16},
    "cpu-long": {"world.train_clips": 1000, "world.test_clips": 32},
    "recall": {"data.rooms": 16, "data.gap": 1024, "data.same_context": True, "world.future": 20},
}

_FOOTAGE = {
    "model.pace": 0.05,
    "train.max_history": 200,
    "train.recolour": True,
    "train.own_history": 0.5,
    "train.drift": 0.3,
    "memory gim.keep": 40,
    "memory gim.distance_scales": [0.5, 1.0, 2.0, 4.0],
}
FOOTAGE: Defaults = {"cpu": _FOOTAGE | {"train.steps": 1400}, "cpu-long": _FOOTAGE}
"""For a folder of footage, whose clips are fewer, longer and harder than the built-in ones."""

_DOOM = _FOOTAGE | {"model.pace": 0.25, "world.context": 160, "world.future": 360, "train.max_history": 340}
DOOM: Defaults = {
    "cpu": _DOOM | {"world.train_clips": 180, "world.test_clips": 32, "train.steps": 1000},
    "cpu-long": _DOOM | {"world.train_clips": 450, "world.test_clips": 64},
}

LOOPS: Defaults = {"*": {"score.metrics": "consistency", "world.test_clips": 24}} | _small_presets({"sampler.steps": 8})
"""With their usual one or two steps, the small models draw an unseen place as grey, and so have nothing to remember."""
LOOPS_FOR_OUTSIDE_MODELS = {
    "data.frames": 481,
    "data.fps": 16,
    "data.speed": 30,
    "data.size": [720, 1280],
    "score.size": [360, 640],
    "score.download": True,
    "score.dino_model": "facebook/dinov2-base",
}
"""Thirty seconds at a pace that public models can keep, and the networks that R2M-Bench compares frames with."""
