"""What files of earlier releases lack.

A stored file writes out every setting that its release had. A setting that it lacks was added later, and takes the
value under which today's code computes what that release did. Class defaults are therefore free to change.
"""

from collections.abc import Mapping
from typing import Any

import attrs

_ADDED_IN_0_2: dict[str, dict[str, Any]] = {
    "ModelConfig": {"preset": None},
    "WanConfig": {"ray_frequencies": [], "camera_attention": "none", "prediction": "velocity"},
    "GimConfig": {
        "float32": False,
        "seed_queries": True,
        "query_scale": 0.02,
        "camera_scale": 1.0,
        "ray_frequencies": [],
        "distance_scales": [],
        "embed_generated": False,
    },
    "ContextAsMemoryConfig": {"nearness": 0.0, "distrust": 0.0},
    "FramePackConfig": {"scale_inputs": False},
    "SsmConfig": {"query_scale": 0.02, "camera_scale": 6.0, "ray_frequencies": [], "embed_generated": False},
    "TrainConfig": {"noise_shift": 1.0, "loss": "velocity", "own_history": 0.0, "own_chunks": 4},
    "DataConfig": {"hold_out": 0, "true_depth": True},
}
_ADDED_IN_0_3: dict[str, dict[str, Any]] = {
    "ModelConfig": {"pace": None},
    "WanConfig": {"partial_cameras": False},
    "GimConfig": {"pose_error": 0.0, "bank": None},
    "ContextAsMemoryConfig": {"near_to": "first"},
    "VmemConfig": {"space_newest": True},
    "TrainConfig": {"compile": False},
    "DataConfig": {"own_mirror": False},
    "SuiteConfig": {
        "tasks": ["room", "walls", "gap", "change", "noise"],
        "crates": 6,
        "light": 1.0,
        "scale": 100.0,
    },
}
"""By the name of the class that holds them: the settings that a release added, and their values before it."""


def earlier_values(cls: type) -> dict[str, Any]:
    """Return the earlier value of each setting that was added to `cls`, or to a class that it derives from."""
    values: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        for added in (_ADDED_IN_0_2, _ADDED_IN_0_3):
            values |= added.get(base.__name__, {})
    return {key: value for key, value in values.items() if key in attrs.fields_dict(cls)}


def completed(stored: Mapping[str, Any], cls: type) -> dict[str, Any]:
    """Return the stored settings of a config class, with those that were added since."""
    return earlier_values(cls) | dict(stored)
