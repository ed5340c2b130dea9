"""The rows of `--policy`, and the causal model that they all share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from memops import CachePolicy, MemopsError, list_policies
from memops.causal.model import CausalConfig, read_config
from memops.config import Choice, unstructure
from memops.errors import one_line
from memops.files import hub
from memops.registry import create

from ..support.faults import Faults
from .presets import Tree
from .request import name_and_settings
from .resolver import choose, registered
from .rows import PlannedRow, accepted, changed, row_name
from .spec import Spec

STARTER = "starter:causal"


@attrs.frozen
class CausalCheckpoint:
    """`name` is what tables call it."""

    name: str
    folder: Path
    config: CausalConfig

    @classmethod
    def read(cls, source: str | Path, folder: Path | None = None) -> "CausalCheckpoint":
        folder = folder or hub.locate(source)
        config = read_config(folder)
        if config.pace is None:
            raise MemopsError(f"{source}: reads no cameras, so it cannot follow a clip's path. Use it with generate.")
        return cls(folder.resolve().name if Path(source).exists() else str(source), folder, config)

    @property
    def settings(self) -> Tree:
        """What a run without memories takes from it."""
        config = self.config
        return {
            "model": {"size": list(config.size), "memory_frames": config.budget, "base": config.base},
            "codec": {"name": config.codec.name},
            f"codec {config.codec.name}": config.codec.config,
        }

    def check_fits(self, spec: Spec) -> None:
        """All rows of a run read the same latents."""
        own, wanted = ([model.size, unstructure(model.codec)] for model in (self.config, spec.model))
        if own != wanted:
            raise MemopsError(
                f"{self.name} has the size and codec {own}, and this run has {wanted}. "
                "Run the policies on their own, and leave model.size and codec as they are."
            )


def _parse(given: Any, spec: Spec) -> tuple[str, Choice]:
    """Return the row's name and its policy, from NAME[:KEY=VALUE…], a class or an instance."""
    if isinstance(given, str):
        name, own = name_and_settings(given)
    elif isinstance(given, CachePolicy):
        name, own = registered("policy", type(given)), unstructure(given.config)
    else:
        name, own = registered("policy", given), {}
    if "budget" in own:
        raise MemopsError("all policies share one budget. Use --set model.memory_frames=N, or --vary it.")
    policy = choose(spec.components, "policy", name, accepted("policy", name, spec.policy) | own)
    return row_name(f"policy:{name}", changed(choose(spec.components, "policy", name, {}), policy)), policy


def policy_rows(asked: Sequence[Any], spec: Spec, causal: CausalCheckpoint) -> tuple[list[PlannedRow], list[str]]:
    """Return the rows to run, and a sentence on each policy that is skipped."""
    causal.check_fits(spec)
    named = [given for given in asked if not (isinstance(given, str) and given.lower() == "all")]
    every = list_policies() if len(named) < len(asked) else []
    rows, skipped, faults = {}, {}, Faults()
    for given in (*every, *named):
        with faults.caught():
            name, choice = _parse(given, spec)
            try:
                policy = create("policy", choice.name, choice.config, budget=spec.model.memory_frames)
                policy.check()
            except MemopsError as error:  # such as a sink that this budget cannot hold
                if given in named:
                    raise
                skipped[name] = one_line(error)
                continue
            if policy.needs_text and not causal.config.backbone["text_width"]:
                skipped[name] = f"it needs a caption, and {causal.name} reads none"
            else:
                rows[name] = PlannedRow(name, policy=choice, needs_depth=policy.needs_depth)
    faults.check()
    return list(rows.values()), [f"{name} is skipped: {reason.rstrip('.')}." for name, reason in skipped.items()]
