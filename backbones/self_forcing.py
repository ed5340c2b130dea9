"""Read the checkpoints of Self-Forcing, Causal Forcing and LongLive as their authors publish them.

They are `torch.save` files of Wan2.1's weights under the original names, with no configuration. Only tensors and
plain containers are read from them, so no code in a file can run.
"""

import logging
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import attrs
import torch
from torch import Tensor

from memops import MemopsError
from memops.errors import one_line

from . import wan_pipeline

Weights = dict[str, Tensor]
_log = logging.getLogger("memops")
_ENTRIES = ("generator_ema", "generator", "model")
"""Where a file may hold the generator, best first."""
_WRAPPERS = re.compile(r"_fsdp_wrapped_module\.|_checkpoint_wrapped_module\.|_orig_mod\.")
_PREFIX = re.compile(r"^(base_model\.)?(model\.)*")
_LORA_NAME = re.compile(r"(?P<layer>.+)\.lora_(?P<half>[AB])\.(default\.)?weight")
_READ_BYTES = 2**24


@attrs.frozen
class Generator:
    """A file's weights under diffusers' names, with any LoRA merged, and the `entry` that held them."""

    weights: Weights = attrs.field(repr=False)
    entry: str | None
    channels: int
    sizes: dict[str, int]
    """The settings of `WanConfig` that the weights' shapes give. They do not give the number of heads."""


def read(path: Path, *, entry: str | None = None, lora: Path | None = None, alpha: float | None = None) -> Generator:
    """Read a generator, from `entry` if the file has it. A LoRA's `alpha` is not stored, and defaults to its rank."""
    content = _load(path)
    entry = next((name for name in (entry, *_ENTRIES) if isinstance(content.get(name), Mapping)), None)
    weights = _tensors(content[entry] if entry else content)
    if ("generator_lora" in content and not entry) or any(map(_LORA_NAME.fullmatch, weights)):
        raise MemopsError(f"{path}: is a LoRA. Give it as lora, and the model that it adapts as the checkpoint.")
    if "blocks.0.self_attn.q.weight" not in weights:
        found = ", ".join(map(str, list(weights or content)[:4])) or "nothing"
        raise MemopsError(f"{path}: holds no Wan2.1 generator, but {found}. Give a file such as self_forcing_dmd.pt.")
    _log.info(f"{path}: reading {entry or 'its weights'}" + (f", with the LoRA {lora}" if lora else ""))
    if lora is not None:
        _merge(weights, lora, alpha)
    channels, sizes = _sizes(weights, path)
    return Generator(wan_pipeline.with_diffusers_names(weights), entry, channels, sizes)


def _load(path: Path) -> Mapping[Any, Any]:
    """Map a file's tensors into memory, so that entries which are not used cost none."""
    _check_archive(path)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except UnpicklingError:
        raise MemopsError(
            f"{path}: holds Python objects besides tensors, and reading those could run its code. "
            "Save the generator's state_dict alone."
        ) from None
    except RuntimeError as error:
        raise MemopsError(f"{path}: is damaged ({one_line(error)[:120]}). Download it again.") from None
    if not isinstance(content, Mapping):
        raise MemopsError(f"{path}: holds a {type(content).__name__}, and a checkpoint is a dictionary of weights")
    return content


def _check_archive(path: Path) -> None:
    """Refuse all but a whole zip archive of weights. torch checks no sums, and before 2.6 ran its other formats."""
    if not path.is_file():
        raise MemopsError(f"{path}: no such file")
    try:
        with zipfile.ZipFile(path) as archive:
            names = {Path(name).name for name in archive.namelist()}
            if "data.pkl" not in names or "constants.pkl" in names:
                raise MemopsError(f"{path}: is an archive or a TorchScript program, and not a file of weights")
            for member in archive.infolist():
                if member.CRC:  # torch can be told to write none
                    with archive.open(member) as stream:
                        while stream.read(_READ_BYTES):
                            pass
    except (zipfile.BadZipFile, zlib.error, EOFError):
        raise MemopsError(
            f"{path}: is cut off, damaged or not a PyTorch checkpoint ({path.stat().st_size:,} bytes). "
            "Download it again; a clone without Git LFS holds only a pointer."
        ) from None


def _tensors(entry: Mapping[Any, Any]) -> Weights:
    """Take an entry's tensors, without the prefixes that training's wrappers gave their names."""
    return {
        _PREFIX.sub("", _WRAPPERS.sub("", str(name))): tensor
        for name, tensor in entry.items()
        if isinstance(tensor, Tensor)
    }


def _read_lora(path: Path) -> dict[str, dict[str, Tensor]]:
    """Read the halves "A" [rank, in] and "B" [out, rank] of each adapted layer."""
    content = _load(path)
    layers: dict[str, dict[str, Tensor]] = {}
    for name, tensor in _tensors(content.get("generator_lora", content)).items():
        if not (match := _LORA_NAME.fullmatch(name)):
            raise MemopsError(f"{path}: is not a plain LoRA, since it has {name}. Give a file such as lora.pt.")
        layers.setdefault(match["layer"], {})[match["half"]] = tensor
    if not layers:
        raise MemopsError(f"{path}: holds no LoRA for a generator. Give a file such as LongLive's lora.pt.")
    return layers


def _merge(weights: Weights, lora: Path, alpha: float | None) -> None:
    """Replace each adapted weight W by W + (α / rank) B A."""
    for layer, halves in _read_lora(lora).items():
        if len(halves) != 2:
            raise MemopsError(f"{lora}: has only lora_{next(iter(halves))} of {layer}")
        weight, down, up = weights.get(f"{layer}.weight"), halves["A"].float(), halves["B"].float()
        rank = len(down)
        if weight is None or (up.shape, down.shape) != ((len(weight), rank), (rank, *weight.shape[1:])):
            raise MemopsError(f"{lora}: its {layer} does not fit this checkpoint, so it adapts another model")
        weights[f"{layer}.weight"] = torch.addmm(weight.float(), up, down, alpha=1 if alpha is None else alpha / rank)


def _sizes(weights: Weights, path: Path) -> tuple[int, dict[str, int]]:
    """Read a latent's channels, and the transformer's sizes, from the weights' shapes."""
    try:
        width, channels, frames, rows, columns = weights["patch_embedding.weight"].shape
        sizes = {
            "width": width,
            "patch": rows,
            "ffn_width": len(weights["blocks.0.ffn.0.weight"]),
            "freq_width": weights["time_embedding.0.weight"].shape[1],
            "text_width": weights["text_embedding.0.weight"].shape[1],
            "layers": len({name.split(".")[1] for name in weights if name.startswith("blocks.")}),
        }
        predicted = len(weights["head.head.weight"])
    except KeyError as error:
        raise MemopsError(f"{path}: lacks {error.args[0]}, so it is not a whole Wan2.1 generator") from None
    if (frames, columns, predicted) != (1, rows, channels * rows * rows):
        raise MemopsError(f"{path}: is not a text-to-video Wan2.1, which reads the latents that it predicts")
    return channels, sizes
