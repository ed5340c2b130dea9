"""What is published. A study is one command of the harness, whose rows share their clips, budget and controls."""

import attrs

from ..evaluation.controls import CONTROLS
from ..planning.presets import ABLATIONS
from ..planning.rows import row_name

POLICY_PREFIX = "policy:"
"""What the harness puts before a policy's name, to name its row."""


def memory_row(asked: str) -> str:
    """Name a memory's row as the harness does: `gim:stride=4` becomes `gim [stride=4]`."""
    name, *settings = asked.split(":")
    return row_name(name, settings)


@attrs.frozen(kw_only=True)
class Study:
    name: str
    flags: str
    """The harness's flags, but for the rows, their seed and the worlds' seed."""
    score: str
    """The score that ranks its rows."""
    memories: dict[str, int] = attrs.field(factory=dict)
    """Each value of `--memory`, with its number of training seeds."""
    policies: tuple[str, ...] = ()
    """These need no training, so each has one row."""
    controls: tuple[str, ...] = tuple(CONTROLS)
    """Those that the harness adds on this data."""
    minutes: float
    """About how long a row takes on one core."""
    on_footage: bool = False
    """Its clips are a folder that the user names, and cannot be drawn."""

    def rows(self) -> list[tuple[str, int]]:
        """List the name and seed of each row."""
        trained = [(memory_row(asked), seed) for asked, seeds in self.memories.items() for seed in range(seeds)]
        untrained = [*(POLICY_PREFIX + name for name in self.policies), *self.controls]
        return trained + [(name, 0) for name in untrained]


PAPERS_MEMORIES = ("gim", "context-as-memory", "framepack", "ssm")
_OTHER_MEMORIES = ("sweep", "mosaic", "vmem", "worldplay", "ttt", "uniform", "sink", "recent")
_EVERY_MEMORY = (*PAPERS_MEMORIES, "survey", *_OTHER_MEMORIES)
_SEEDS = 3
_ABLATED = tuple(name for names in ABLATIONS.values() for name in names)

# `memflow` is left out, since it needs a caption and `starter:causal` reads none.
_BOUNDED_POLICIES = (
    *("window", "sink", "uniform", "camera", "memory"),
    *("rolling-sink", "infinity-rope", "deep-forcing", "worldkv", "loci"),
)
_POLICIES = ("full", *_BOUNDED_POLICIES)

_FROM_ONE_IMAGE = tuple(name for name, control in CONTROLS.items() if control.one_image)
_ON_THE_SUITE = "--data suite --metrics psnr,task_psnr,correlation,ssim"


def _at_budget(budget: int) -> Study:
    flags = f"{_ON_THE_SUITE} --set model.memory_frames={budget}"
    return Study(name=f"budget-{budget}", flags=flags, score="task_psnr", policies=_BOUNDED_POLICIES, minutes=1.5)


_STUDIES = (
    Study(
        name="suite",
        flags=_ON_THE_SUITE,
        score="task_psnr",
        memories=dict.fromkeys(_EVERY_MEMORY, _SEEDS),
        policies=_POLICIES,
        minutes=2.5,
    ),
    Study(
        name="freedoom",
        flags="--teacher dinov2 --metrics psnr,correlation,ssim",
        score="psnr",
        memories=dict.fromkeys((*PAPERS_MEMORIES, "survey"), _SEEDS),
        minutes=6.5,
        on_footage=True,
    ),
    Study(
        name="loops",
        flags="--data loops",
        score="consistency",
        memories=dict.fromkeys(_EVERY_MEMORY, _SEEDS),
        policies=_POLICIES,
        controls=_FROM_ONE_IMAGE,
        minutes=2,
    ),
    Study(
        name="ablations",
        flags="--data parallax --metrics psnr,task_psnr,correlation,ssim,reprojection",
        score="task_psnr",
        memories=dict.fromkeys(_ABLATED, _SEEDS),
        minutes=2,
    ),
    _at_budget(2),
    _at_budget(8),
    Study(
        name="learned-codec",
        flags="--data room --metrics psnr,correlation,ssim --set codec.name=learned",
        score="psnr",
        memories=dict.fromkeys(("gim", "context-as-memory", "survey"), _SEEDS),
        minutes=2.5,
    ),
)
STUDIES = {study.name: study for study in _STUDIES}
BUDGETS = {2: "budget-2", 4: "suite", 8: "budget-8"}
"""The study that has the policies at each budget, in latents."""
