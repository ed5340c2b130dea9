"""The presets, as the sections that `--set` changes. What a preset leaves out keeps its class's default.

A section such as "memory gim" holds the settings of one component, and counts wherever that component is used.
"""

from typing import Any

from memops.files.release import WAN

Tree = dict[str, dict[str, Any]]


def overlaid(*layers: Tree) -> Tree:
    """Merge layers key by key into new sections. Later layers win."""
    merged: Tree = {}
    for layer in layers:
        for section, settings in layer.items():
            merged[section] = merged.get(section, {}) | settings
    return merged


_RAY_FREQUENCIES = [2.5, 5.0]

_CPU: Tree = {
    "model": {"size": [48, 64], "chunk": 2, "memory_frames": 4, "pace": 0.2},
    "sampler": {"steps": 2},
    "backbone": {"name": "wan"},
    "codec": {"name": "thumbnail"},
    "teacher": {"name": "auto"},
    "estimator": {"name": "direct"},
    "train": {
        "steps": 800,
        "batch": 8,
        "micro_batch": 8,
        "learning_rate": 3e-3,
        "muon_rate": 0.01,
        "warmup": 0.02,
        "decay": 0.5,
        "max_history": 128,
        "context_dropout": 0.03,
        "noise_shift": 3.0,
        "loss": "clean",
        "bfloat16": False,
        "recompute": False,
        "save_every": 15,
    },
    "score": {"size": None, "fit": "stretch", "download": False},
    "run": {"threads": 1, "batch": 16},
    "backbone wan": {
        "width": 64,
        "ffn_width": 128,
        "heads": 2,
        "layers": 3,
        "patch": 4,
        "freq_width": 32,
        "text_width": 0,
        "cameras": "rays",
        "ray_frequencies": _RAY_FREQUENCIES,
        "camera_attention": "bearing",
        "prediction": "clean",
    },
    "memory gim": {
        "keep": 16,
        "seed_queries": False,
        "query_scale": 1.0,
        "camera_scale": 3.0,
        "ray_frequencies": _RAY_FREQUENCIES,
    },
    "memory ssm": {"camera_scale": 3.0, "ray_frequencies": _RAY_FREQUENCIES},
    "memory ttt": {"camera_scale": 3.0, "ray_frequencies": _RAY_FREQUENCIES},
    "objective geometry": {"head_width": 64, "heads": 2},
    "teacher dinov2": {"columns": 5},
    "teacher depth-anything": {"columns": 5},
    "teacher vggt": {"columns": 5},
}

_CPU_LONG = overlaid(
    _CPU,
    {
        "train": {"steps": 4000},
        "world": {"train_clips": 1200, "test_clips": 64},
        "backbone wan": {"width": 96, "ffn_width": 192, "heads": 3},
        "memory gim": {"heads": 3, "keep": 24},
    },
)

_PAPER: Tree = {
    "model": {"base": WAN},
    "backbone": {"name": "wan"},
    "codec": {"name": "wan"},
    "teacher": {"name": "vggt"},
    "estimator": {"name": "direct"},
    "data": {"tests": ["mem_test", "action_space_test", "mirror_test"]},
    "world": {"train_clips": 100, "test_clips": 8, "context": 161, "future": 160},
    # The paper's model does not mark generated frames, and so neither do its rivals.
    "memory gim": {"embed_generated": False},
    "memory ssm": {"embed_generated": False},
    "memory ttt": {"embed_generated": False},
}

# Sized for one 24 GB GPU, by counting. Its learning rate and schedule are guesses that no run has tuned.
_GPU = overlaid(
    _PAPER,
    {
        "model": {"size": [256, 448], "chunk": 8, "memory_frames": 8},
        "sampler": {"steps": 20},
        "train": {"steps": 1500, "batch": 8, "learning_rate": 1e-4, "warmup": 0.02, "decay": 0.2},
        "score": {"horizon": 480},
        "data": {"tests": ["mem_test", "action_space_test"]},
        "backbone wan": {"lora_rank": 32, "cameras": "rays"},
        "teacher vggt": {"columns": 19},
    },
)

PRESETS: dict[str, Tree] = {"cpu": _CPU, "cpu-long": _CPU_LONG, "gpu": _GPU, "paper": _PAPER}

RECALL = "recall"
"""The name under which a data set keeps its defaults for that command."""
RECALL_SIZES: Tree = {
    "world": {"context": 1088, "future": 200, "test_clips": 8},
    "model": {"size": [48, 64], "pace": 0.2},
    "codec": {"name": "thumbnail"},
}
"""What `recall` changes in the `paper` preset, which gives it the chunk and the budget."""

ABLATIONS = {
    "geometry": ("gim", "gim:objective=none", "gim:objective=geometry-forcing"),
    "pruning": ("gim", "gim:pruning=uniform", "gim:pruning=fps"),
    "compact": ("gim", "gim:stride=1", "gim:compact_ffn=true", "gim:stride=4"),
}
"""The paper's Tables 2-4, as values of `--memory`."""
DEFAULT_MEMORY = "gim"
