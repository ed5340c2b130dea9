"""The presets, as the sections that `--set` changes. What a preset leaves out keeps its config's default."""

from typing import Any

from memops.release import WAN

Tree = dict[str, dict[str, Any]]

_CPU: Tree = {
    "model": {"size": [48, 64], "chunk": 2, "memory_frames": 4, "pace": 0.2},
    "sampler": {"steps": 4},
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
        "replay": 0.5,
        "bfloat16": False,
        "recompute": False,
        "save_every": 15,
    },
    "score": {"size": None, "fit": "stretch", "download": False},
    "run": {"threads": 1, "batch": 16},
    # The sizes that suit so small a model, by section and component.
    "components": {
        "backbone wan": {
            "width": 64,
            "ffn_width": 128,
            "heads": 2,
            "layers": 3,
            "patch": 4,
            "freq_width": 32,
            "text_width": 0,
            "cameras": "rays",
        },
        "memory gim": {"keep": 16},
        "objective geometry": {"head_width": 64, "heads": 2},
        "teacher dinov2": {"columns": 5},
        "teacher depth-anything": {"columns": 5},
        "teacher vggt": {"columns": 5},
    },
}

_PAPER: Tree = {
    "model": {"base": WAN},
    "backbone": {"name": "wan"},
    "codec": {"name": "wan"},
    "teacher": {"name": "vggt"},
    "estimator": {"name": "direct"},
    "data": {"tests": ["mem_test", "action_space_test", "mirror_test"]},
    "world": {"train_clips": 100, "test_clips": 8, "context": 161, "future": 160},
    "components": {},
}

# Sized for one 24 GB GPU, by counting. Its learning rate and schedule are guesses that no run has tuned.
_GPU: Tree = _PAPER | {
    "model": {"base": WAN, "size": [256, 448], "chunk": 8, "memory_frames": 8},
    "sampler": {"steps": 20},
    "train": {"steps": 1500, "batch": 8, "learning_rate": 1e-4, "warmup": 0.02, "decay": 0.2},
    "score": {"horizon": 480},
    "data": {"tests": ["mem_test", "action_space_test"]},
    "components": {"backbone wan": {"lora_rank": 32, "cameras": "rays"}, "teacher vggt": {"columns": 19}},
}

PRESETS: dict[str, Tree] = {
    "cpu": _CPU,
    "cpu-long": _CPU | {"train": _CPU["train"] | {"steps": 2000}, "world": {"train_clips": 1200, "test_clips": 64}},
    "gpu": _GPU,
    "paper": _PAPER,
}

_RAY_FREQUENCIES = [2.5, 5.0]

RECIPE: Tree = {
    "sampler": {"steps": 2},
    "train": {"replay": 0.0, "noise_shift": 3.0, "loss": "clean"},
    "components": {
        "backbone wan": {"ray_frequencies": _RAY_FREQUENCIES, "camera_attention": "bearing", "prediction": "clean"},
        "memory gim": {
            "seed_queries": False,
            "query_scale": 1.0,
            "camera_scale": 3.0,
            "ray_frequencies": _RAY_FREQUENCIES,
        },
        "memory ssm": {"camera_scale": 3.0, "ray_frequencies": _RAY_FREQUENCIES},
        "memory ttt": {"camera_scale": 3.0, "ray_frequencies": _RAY_FREQUENCIES},
        "memory framepack": {"scale_inputs": True},
        "memory context-as-memory": {"distrust": 1.0, "nearness": 1.0},
    },
}
"""What the small presets change in `_CPU`, key by key. A folder that version 0.1.0 began goes on without it."""

_LONG_STEPS = 4000

RECIPE_LONG: Tree = {
    "train": {"steps": _LONG_STEPS},
    "components": {
        "backbone wan": {"width": 96, "ffn_width": 192, "heads": 3},
        "memory gim": {"heads": 3, "keep": 24},
    },
}
"""What `cpu-long` changes after that."""


FOOTAGE: dict[str, Any] = {"recolour": True, "drift": 0.6}
"""What version 0.1.0's `cpu` presets changed in `train` for footage."""


def overlaid(under: Tree, over: Tree) -> Tree:
    """New sections with the keys of both, in which `over` wins."""
    return {section: under.get(section, {}) | over.get(section, {}) for section in under | over}


def changed(tree: Tree, changes: Tree) -> Tree:
    """A preset with `changes` key by key, within each component too."""
    merged = overlaid(tree, changes)
    for component, settings in changes.get("components", {}).items():
        merged["components"][component] = tree["components"].get(component, {}) | settings
    return merged


def preset_tree(name: str, released: bool = False) -> Tree:
    """A preset's sections; with `released`, as version 0.1.0 had them."""
    tree = PRESETS[name]
    if released or name not in ("cpu", "cpu-long"):
        return tree
    tree = changed(tree, RECIPE)
    return changed(tree, RECIPE_LONG) if name == "cpu-long" else tree


ABLATIONS = {
    "geometry": ("gim", "gim:objective=none", "gim:objective=geometry-forcing"),
    "pruning": ("gim", "gim:pruning=uniform", "gim:pruning=fps"),
    "compact": ("gim", "gim:stride=1", "gim:compact_ffn=true", "gim:stride=4"),
}
"""The paper's Tables 2-4, as values of `--memory`."""
DEFAULT_MEMORY = "gim"
