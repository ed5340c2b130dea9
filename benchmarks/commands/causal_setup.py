"""What `generate` and `fidelity` share: a causal model on its device, its policies, and whether they fit."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import attrs
import torch

from memops import CachePolicy, MemopsError, create_policy, load_plugin
from memops.causal import published
from memops.causal.model import CausalModel, is_causal
from memops.causal.rollout import CausalRollout
from memops.config import Choice, structure, unstructure
from memops.files import hub
from memops.guards.weights import signature
from memops.registry import registry

from ..experiment.free_memory import free_bytes
from ..planning.request import Request, name_and_settings
from ..provenance.fingerprints import fingerprint
from ..provenance.parts import describe, describe_code
from ..training.acceleration import autocast, inference
from ..training.processes import choose_device

OPTIONS = ("lora", "base", "revision", "seed", "device", "set", "settings", "config", "plugin")
GB = 10**9
DECODER_VALUES = 5600
"""For each pixel of a frame, the numbers that Wan's decoder holds at its peak, its state included."""


@attrs.frozen
class _Computing:
    device: str | None = None
    compile: bool = False


@attrs.frozen
class NamedPolicy:
    """A policy, the text that asked for it, and a digest of its settings and its code."""

    name: str
    policy: CachePolicy
    digest: str


def is_causal_checkpoint(checkpoint: Any) -> bool:
    """Tell whether a checkpoint is a causal model, without loading or downloading it."""
    if not isinstance(checkpoint, str | Path):
        return isinstance(checkpoint, CausalModel)
    is_starter = str(checkpoint).startswith(hub.STARTER)
    folder = hub.locate(checkpoint) if is_starter else Path(checkpoint).expanduser()
    return published.is_published(checkpoint) or is_causal(folder)


class Setup:
    """A model that is ready to generate. One that was passed in is moved and cast in place."""

    def __init__(
        self, checkpoint: CausalModel | str | Path, options: dict[str, Any], budget: int | None = None
    ) -> None:
        """Load the model. A `budget` replaces its own, unless the `options` set one."""
        lora = options.get("lora")
        request = Request.of({name: value for name, value in options.items() if name != "lora"})
        if len(request.seed) != 1:
            raise MemopsError("give one seed")
        self.seed = request.seed[0]
        for source in request.plugin:
            load_plugin(source)
        changes = request.changes()
        computing = structure(changes.pop("run", {}), _Computing, "run")
        self.device = choose_device(computing.device)
        self.dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float32

        settings: dict[str, Any] = {} if budget is None else {"model.budget": budget}
        settings |= {f"{section}.{key}": value for section, own in changes.items() for key, value in own.items()}
        if not isinstance(checkpoint, CausalModel):
            self.model = CausalModel.from_pretrained(
                checkpoint, lora=lora, revision=request.revision, settings=settings
            )
        elif lora is None:
            self.model = checkpoint.with_settings(settings)
        else:
            raise MemopsError("a LoRA is merged as a model loads. Give it to CausalModel.from_pretrained.")
        code = describe_code("causal", CausalRollout, type(self.model.backbone)).key
        weights = signature(self.model.backbone.state_dict())
        self.digest = fingerprint(unstructure(self.model.config), weights, code, self.seed, self.device.type)
        """Of all that a video depends on, but for its policy and its inputs."""
        with inference(self.model, self.device, bfloat16=True, compiled=computing.compile):  # type: ignore[arg-type]
            self.model.codec.device = self.device

    def precision(self) -> AbstractContextManager[Any]:
        """Give the context for the transformer. The decoder stays outside it, or its state would be float32."""
        return autocast(self.device, bfloat16=True)

    def policy(self, wanted: str | type[CachePolicy] | CachePolicy | None) -> NamedPolicy:
        """Build the policy of NAME[:KEY=VALUE…], a class or an instance. The model has a default, and a `budget`."""
        if isinstance(wanted, CachePolicy):
            name, settings = registry().adopt("policy", type(wanted)), unstructure(wanted.config)
            policy = wanted
            text = ":".join([name, *(f"{key}={value}" for key, value in {"budget": policy.budget, **settings}.items())])
        else:
            text = (
                registry().adopt("policy", wanted) if isinstance(wanted, type) else wanted or self.model.config.policy
            )
            name, settings = name_and_settings(text)
            policy = create_policy(name, **{"budget": self.model.config.budget} | settings)
        code = describe("policy", Choice(name, unstructure(policy.config))).key
        return NamedPolicy(text, policy, fingerprint(code, policy.budget))

    def lack(self, kind: CachePolicy | type[CachePolicy]) -> str | None:
        """Name what a policy needs and the model does not have, if anything."""
        if kind.needs_cameras and not self.model.has_cameras:
            return "it needs cameras, and this model has none"
        if kind.needs_text and not self.model.has_text:
            return "it needs a caption, and this model reads none"
        return None

    def check(self, named: NamedPolicy, length: int, *, decodes: bool) -> None:
        """Refuse a policy that the model cannot serve, or whose cache for `length` latents would not fit."""
        if lack := self.lack(named.policy):
            raise MemopsError(f"the policy {named.name} cannot run: {lack}")
        if not (fault := self._too_large(named.policy, length, decodes)):
            return
        config = self.model.config
        windows = (create_policy(config.policy, budget=budget) for budget in range(config.budget, 0, -1))
        fitting = next((window for window in windows if not self._too_large(window, length, decodes)), None)
        remedy = "Lower model.size, since no policy fits."
        if fitting is not None:
            needed = self._needed(fitting, length)[0] / GB
            remedy = f"The policy {config.policy}:budget={fitting.budget} fits, in {needed:.3g} GB."
        raise MemopsError(f"the policy {named.name} {fault}. {remedy}")

    def _needed(self, policy: CachePolicy, length: int) -> list[float]:
        """Count a cache's bytes on the device, and on the host."""
        held = policy.latents_held(length, self.model.config.block)
        return [latents * self.model.latent_bytes(self.dtype) for latents in held]

    def _too_large(self, policy: CachePolicy, length: int, decodes: bool) -> str | None:
        on_device, on_host = self._needed(policy, length)
        height, width = self.model.config.size
        decoder = DECODER_VALUES * height * width * self.dtype.itemsize if decodes and self.model.config.base else 0
        if self.device.type == "cuda":
            unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
            free = torch.cuda.mem_get_info(self.device)[0] + unused - decoder
            places = [("the GPU", on_device, free), ("the host", on_host, free_bytes())]
        else:
            places = [("the host", on_device + on_host, free_bytes() - decoder)]
        for place, needed, free in places:
            if needed > free:
                return (
                    f"needs {needed / GB:.3g} GB for the keys and values of a video of {length:,} latents, "
                    f"and {place} has {max(free, 0) / GB:.3g} GB to spare"
                )
        return None
