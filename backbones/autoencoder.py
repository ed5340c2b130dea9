"""A learned codec for the small presets. Like a video VAE it compresses time, and its latents are not images."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice

import attrs
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from memops import Codec, MemopsError, seeds
from memops.config import between
from memops.interfaces import Size

from .thumbnail import GREY, SPREAD

_STRIDE, _CELL = 2, 2
"""A latent cell stands for 2 × 2 pixels in each of two frames, once they are resized to twice the grid."""
_VIDEOS, _FRAMES = 128, 4096
"""The most that fitting reads."""
_BATCH, _LEARNING_RATE = 8, 8e-3
_LATENT_NOISE, _SIZE_PRICE = 0.25, 0.01
"""Noise is added while fitting, so that the decoder forgives a model's small errors."""
_AT_ONCE, _NORMALISING_RUNS = 16, 512


@attrs.frozen
class AutoencoderConfig:
    grid: tuple[int, int] = between((16, 24), 1, 256)
    """A latent's rows and columns."""
    channels: int = between(4, 1, 64)
    """A latent's channels."""
    width: int = between(32, 1, 1024)
    """The channels inside the encoder and the decoder."""
    steps: int = between(1000, 1, 10**6)
    """Of fitting."""


class _Half(nn.Module):
    """An encoder or a decoder: a linear map, which learns quickly, and a network that corrects it."""

    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.first = nn.Conv2d(inputs, width, 3, padding=1)
        # Wider than tall, since a turn moves the second frame sideways.
        self.blocks = nn.ModuleList(nn.Conv2d(width, width, 3, padding=(1, d), dilation=(1, d)) for d in (3, 1))
        self.last = nn.Conv2d(width, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        hidden = self.first(x)
        for block in self.blocks:
            hidden = hidden + block(F.silu(hidden))
        return self.linear(x) + self.last(F.silu(hidden))


class _Network(nn.Module):
    mean: Tensor
    deviation: Tensor
    """Of each channel of the encoder's output. The deviation is 0 until the network is fitted."""

    def __init__(self, config: AutoencoderConfig) -> None:
        super().__init__()
        values = 3 * _STRIDE * _CELL**2
        self.encoder = _Half(values, config.width, config.channels)
        self.decoder = _Half(config.channels, config.width, values)
        self.register_buffer("mean", torch.zeros(config.channels, 1, 1))
        self.register_buffer("deviation", torch.zeros(config.channels, 1, 1))


def _cells(images: Tensor) -> Tensor:
    """Images [N, stride, 3, H, W] as the encoder's input [N, values, h, w]."""
    return rearrange(images, "n t c (h p) (w q) -> n (t c p q) h w", p=_CELL, q=_CELL)


def _images(cells: Tensor) -> Tensor:
    return rearrange(cells, "n (t c p q) h w -> n t c (h p) (w q)", t=_STRIDE, p=_CELL, q=_CELL)


@contextmanager
def _on_host(learning: bool = False) -> Iterator[None]:
    """In float32 on the CPU, whatever the caller has set, so that a GPU run has the same latents."""
    with torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.set_grad_enabled(learning):
        yield


class Autoencoder(Codec):
    """A little autoencoder, fitted to the training clips. Each latent after the first holds two frames.

    It is fitted once, on one CPU thread, to the first frames of up to 128 clips. Its weights go into the checkpoint.
    """

    Config = AutoencoderConfig
    stride = _STRIDE
    needs_fitting = True

    def __init__(self, config: AutoencoderConfig, *, size: Size, base: str | None = None) -> None:
        super().__init__(config, size=size, base=base)
        self.latent_shape = (config.channels, *config.grid)
        with _on_host(), seeds.seeded("autoencoder"):
            self.network = _Network(config)

    def _small(self, frames: Sequence[Tensor]) -> Tensor:
        """Frames as images [T, 3, H, W] of unit scale, at twice the grid."""
        pixels = torch.stack(list(frames)).cpu().permute(0, 3, 1, 2).float()
        size = [_CELL * cells for cells in self.config.grid]
        return (F.interpolate(pixels, size, mode="bicubic", antialias=True) - GREY) / SPREAD

    def _examples(self, videos: Sequence[Callable[[], Iterable[Tensor]]]) -> tuple[Tensor, Tensor]:
        """Images from the starts of some videos, and the indices [N, stride] of every run that a latent could hold."""
        chosen = torch.randperm(len(videos))[:_VIDEOS].tolist()
        images: list[Tensor] = []
        runs = []
        for number in chosen:
            frames = self.checked_frames(islice(videos[number](), _FRAMES // len(chosen)), any_size=True)
            start = len(images)
            images += [self._small([frame])[0] for frame in frames]
            ends = torch.arange(start, len(images))
            runs.append((ends[:, None] + torch.arange(1 - _STRIDE, 1)).clamp_min(start))
        if not images:
            raise MemopsError("the learned codec has no frames to be fitted to. Give it training clips.")
        return torch.stack(images), torch.cat(runs)

    def fit(self, videos: Sequence[Callable[[], Iterable[Tensor]]]) -> None:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # the order of sums, and so every weight, depends on it
        try:
            with _on_host(learning=True), seeds.seeded("autoencoder"):
                self.network = _fitted(_Network(self.config), *self._examples(videos), self.config.steps)
        finally:
            torch.set_num_threads(threads)

    def _check_fitted(self) -> None:
        if not self.network.deviation.all():
            raise MemopsError(
                "the learned codec is not fitted. Call its fit(videos), or load a checkpoint that has it."
            )

    def encode(self, frames: Iterable[Tensor]) -> Iterator[Tensor]:
        self._check_fitted()
        network, frames = self.network, self.checked_frames(frames, any_size=True)
        first = list(islice(frames, 1))
        frames = chain(first * _STRIDE, frames)  # the first latent holds one frame, standing still
        while len(group := list(islice(frames, _STRIDE * _AT_ONCE))) >= _STRIDE:
            whole = len(group) - len(group) % _STRIDE
            with _on_host():
                cells = _cells(self._small(group[:whole]).unflatten(0, (-1, _STRIDE)))
                latents = (network.encoder(cells) - network.mean) / network.deviation
            yield from latents.contiguous()

    def decode(self, latents: Iterable[Tensor]) -> Iterator[Tensor]:
        self._check_fitted()
        for number, latent in enumerate(latents):
            with _on_host():
                raw = latent[None].float().cpu() * self.network.deviation + self.network.mean
                images = _images(self.network.decoder(raw))[0]
                pixels = F.interpolate(images, self.size, mode="bicubic") * SPREAD + GREY
            frames = pixels.round().clamp(0, 255).byte().permute(0, 2, 3, 1)
            yield from frames if number else frames[:1]


def _fitted(network: _Network, images: Tensor, runs: Tensor, steps: int) -> _Network:
    optimiser = torch.optim.Adam(network.parameters(), _LEARNING_RATE, betas=(0.9, 0.99))
    for step in range(steps):
        warming, cooling = (step + 1) / (0.05 * steps), (steps - step) / (0.5 * steps)
        optimiser.param_groups[0]["lr"] = _LEARNING_RATE * min(warming, cooling, 1)
        cells = _cells(images[runs[torch.randint(len(runs), (_BATCH,))]])
        latents = network.encoder(cells)
        noisy = latents + _LATENT_NOISE * torch.randn_like(latents)
        # Without a price on their size, the latents would grow until the noise meant nothing.
        loss = F.mse_loss(network.decoder(noisy), cells) + _SIZE_PRICE * latents.square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    with torch.no_grad():
        sample = runs[torch.randperm(len(runs))[:_NORMALISING_RUNS]]
        deviation, mean = torch.std_mean(network.encoder(_cells(images[sample])), (0, 2, 3), correction=0)
        network.mean.copy_(mean[:, None, None])
        network.deviation.copy_(deviation[:, None, None].clamp_min(_LATENT_NOISE))
    return network
