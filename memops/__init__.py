"""Interchangeable memories for video world models."""

from .attaching import attach
from .errors import MemopsError
from .interfaces import Backbone, Chunk, Codec, Embed, Estimate, Estimator, Evidence, MemoryOperator, Objective, Teacher
from .model import WorldModel
from .patch_embed import PatchEmbed
from .pruning import prune
from .registry import create_objective, create_operator, create_teacher, hookimpl, list_operators, load_plugin
from .rollout import Rollout
from .values import Cameras, Frames, Tokens

from . import harness, testing  # isort: skip

__all__ = [
    "Backbone",
    "Cameras",
    "Chunk",
    "Codec",
    "Embed",
    "Estimate",
    "Estimator",
    "Evidence",
    "Frames",
    "MemopsError",
    "MemoryOperator",
    "Objective",
    "PatchEmbed",
    "Rollout",
    "Teacher",
    "Tokens",
    "WorldModel",
    "attach",
    "create_objective",
    "create_operator",
    "create_teacher",
    "harness",
    "hookimpl",
    "list_operators",
    "load_plugin",
    "prune",
    "testing",
]
