"""Video of high dynamic range, as phones record it, tone-mapped to ordinary frames. The curves are ITU-R BT.2100's."""

import functools
from fractions import Fraction
from itertools import pairwise

import av
import av.filter
import numpy as np

CURVES = {16: "PQ", 18: "HLG"}
"""By FFmpeg's number for the transfer tag."""
_WHITE_NITS = 203
"""Where HDR video puts a white wall."""
_PQ_NITS, _HLG_NITS, _HLG_GAMMA = 10_000, 1000, 1.2
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT709 = 1
_FROM_BT2020 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
_TONE_MAP = "mobius:param=0.8:desat=0:peak=10"
"""Leaves all below 0.8 of white as it is, and rolls the rest off."""
_DISPLAY_GAMMA = 2.4


@functools.cache
def _light(curve: str) -> np.ndarray:
    """Tabulate the linear light of each 16-bit value, from 0 to 1."""
    signal = np.linspace(0, 1, 2**16)
    if curve == "PQ":
        root = signal ** (1 / 78.84375)
        light = ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    else:
        light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return light.astype(np.float32)


def _rolled_off(light: np.ndarray) -> np.ndarray:
    """Pass linear light [H, W, 3] through FFmpeg's tone mapper."""
    frame = av.VideoFrame.from_ndarray(light, format="gbrpf32le")
    graph = av.filter.Graph()
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1))
    for one, other in pairwise([source, graph.add("tonemap", _TONE_MAP), graph.add("buffersink")]):
        one.link_to(other)
    graph.configure()
    graph.push(frame)
    return graph.pull().to_ndarray()  # type: ignore[union-attr]


def tone_mapped(signal: np.ndarray, curve: str, primaries: int) -> np.ndarray:
    """Convert a uint16 frame [H, W, 3] to uint8 for an ordinary display. `primaries` is FFmpeg's tag."""
    light = _light(curve)[signal]
    if curve == "PQ":
        light *= _PQ_NITS / _WHITE_NITS
    else:
        light *= _HLG_NITS / _WHITE_NITS * (light @ _LUMINANCE)[..., None] ** (_HLG_GAMMA - 1)
    if primaries != _BT709:
        light = (light @ _FROM_BT2020.T).clip(0)
    return (255 * _rolled_off(light).clip(0, 1) ** (1 / _DISPLAY_GAMMA)).round().astype(np.uint8)
