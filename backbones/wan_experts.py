"""Attach to every transformer of a pipeline. Wan2.2-A14B has two: one for high noise, and one for low."""

import gc
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from memops import Cameras, Frames, Tokens

from .wan_attachment import Attachment, load_added, save_added

_EXPERTS = ("transformer", "transformer_2")


def _experts_in(attributes: dict[str, Any]) -> list[Any]:
    return [attributes[name] for name in _EXPERTS if attributes.get(name) is not None]


def _transformers(model: Any) -> list[Any]:
    """List the transformers of a pipeline, or of the pipeline that holds the transformer `model`."""
    if not isinstance(model, nn.Module):
        return _experts_in(getattr(model, "__dict__", {})) or [model]
    # A transformer does not know its pipeline, whose other expert would run most steps with no memory.
    for holder in gc.get_referrers(model):
        attributes = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
        experts = _experts_in(attributes)
        is_pipeline = "_internal_dict" in attributes  # where diffusers keeps a config
        if is_pipeline and len(experts) == len(_EXPERTS) and any(expert is model for expert in experts):
            return experts
    return [model]


def attach(model: Any, memory: str, **settings: Any) -> "Attachment | Experts":
    """Attach to a transformer, or to all of a pipeline's. If that fails for one, none is changed."""
    parts: list[Attachment] = []
    try:
        for transformer in dict.fromkeys(_transformers(model)):
            parts.append(Attachment(transformer, memory, **settings))
    except BaseException:
        for part in parts:
            part.detach()
        raise
    if len(parts) == 1:
        return parts[0]
    logging.getLogger("memops").info("the pipeline has two transformers, and each now has a memory")
    return Experts(*parts)


class Experts(nn.Module):
    """An `Attachment` for each of two transformers, with one history and one aim, and the same methods.

    Each has weights of its own, since each reads its own patch embedding.
    """

    def __init__(self, transformer: Attachment, transformer_2: Attachment) -> None:
        super().__init__()
        self.transformer, self.transformer_2 = transformer, transformer_2

    @property
    def _parts(self) -> Sequence[Attachment]:
        return self.transformer, self.transformer_2

    @property
    def _latest(self) -> Attachment:
        return max(self._parts, key=lambda part: part.called_at)

    @property
    def memory(self) -> nn.ModuleList:
        """Both memories."""
        return nn.ModuleList(part.memory for part in self._parts)

    @property
    def layers(self) -> nn.ModuleList:
        """Both sets of camera and action layers."""
        return nn.ModuleList(part.layers for part in self._parts)

    @property
    def tokens(self) -> Tokens | None:
        """Those of the transformer that was called last."""
        return self._latest.tokens

    @property
    def losses(self) -> dict[str, Tensor]:
        """Those of the transformer that was called last."""
        return self._latest.losses

    def observe(self, frames: Frames) -> None:
        for part in self._parts:
            part.observe(frames)

    def aim(self, cameras: Cameras, actions: Tensor | None = None, *, seed: int = 0) -> None:
        for part in self._parts:
            part.aim(cameras, actions, seed=seed)

    def forget(self) -> None:
        for part in self._parts:
            part.forget()

    def detach(self) -> None:
        for part in self._parts:
            part.detach()

    def save(self, path: str | Path) -> None:
        save_added(self, self._parts, Path(path))

    def load(self, path: str | Path) -> None:
        load_added(self, self._parts, Path(path))
