"""Interchangeable memories for video world models."""

from .attaching import attach
from .causal.model import CausalModel
from .causal.rollout import CausalRollout
from .errors import MemopsError
from .interfaces import Backbone, Chunk, Codec, Embed, Estimate, Estimator, Evidence, MemoryOperator, Objective, Teacher
from .kv.cache import KVCache
from .kv.policy import CachePolicy
from .model import WorldModel
from .nn.patch_embed import PatchEmbed
from .pruning import prune
from .registry import (
    create_objective,
    create_operator,
    create_policy,
    create_teacher,
    hookimpl,
    list_operators,
    list_policies,
    load_plugin,
)
from .rollout import Rollout
from .scale import Ruler
from .values import Cameras, Frames, Tokens

from . import harness, testing  # isort: skip

__version__ = "0.3.0"
__all__ = [
    "Backbone",
    "CachePolicy",
    "Cameras",
    "CausalModel",
    "CausalRollout",
    "Chunk",
    "Codec",
    "Embed",
    "Estimate",
    "Estimator",
    "Evidence",
    "Frames",
    "KVCache",
    "MemopsError",
    "MemoryOperator",
    "Objective",
    "PatchEmbed",
    "Rollout",
    "Ruler",
    "Teacher",
    "Tokens",
    "WorldModel",
    "attach",
    "create_objective",
    "create_operator",
    "create_policy",
    "create_teacher",
    "harness",
    "hookimpl",
    "list_operators",
    "list_policies",
    "load_plugin",
    "prune",
    "testing",
]
