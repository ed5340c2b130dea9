"""The settings that suit `loops`."""

from ..presets import Defaults

LOOPS: Defaults = {"*": {"score.metrics": "consistency", "world.test_clips": 24}}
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
