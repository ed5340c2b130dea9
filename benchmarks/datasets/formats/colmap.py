"""COLMAP's models, as text or binary."""

import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from memops import MemopsError
from memops.interfaces import Size

from .. import layout
from . import order
from .lenses import coefficients, refusal
from .text import is_comment, numbers, read_lines
from .trajectory import Lenses, Poses, Reading, from_quaternions


class _Pinhole(NamedTuple):
    focals: int
    parameters: int


_PINHOLES = {
    "SIMPLE_PINHOLE": _Pinhole(focals=1, parameters=3),
    "PINHOLE": _Pinhole(focals=2, parameters=4),
    "SIMPLE_RADIAL": _Pinhole(focals=1, parameters=4),
    "RADIAL": _Pinhole(focals=1, parameters=5),
    "OPENCV": _Pinhole(focals=2, parameters=8),
    "FULL_OPENCV": _Pinhole(focals=2, parameters=12),
}
_MODELS = (
    "SIMPLE_PINHOLE",
    "PINHOLE",
    "SIMPLE_RADIAL",
    "RADIAL",
    "OPENCV",
    "OPENCV_FISHEYE",
    "FULL_OPENCV",
    "FOV",
    "SIMPLE_RADIAL_FISHEYE",
    "RADIAL_FISHEYE",
    "THIN_PRISM_FISHEYE",
    "RAD_TAN_THIN_PRISM_FISHEYE",
)
"""In the order of their numbers in binary files."""
_POINT_BYTES = 24
_LONGEST_NAME = 4096
_READING = Reading(world_to_camera=True)


class _Image(NamedTuple):
    name: str
    camera: float
    pose: Sequence[float]
    """qw qx qy qz tx ty tz"""


class _Camera(NamedTuple):
    lens: np.ndarray
    size: Size
    distortion: np.ndarray


def _pinhole(model: str, where: str) -> _Pinhole:
    if model not in _PINHOLES:
        raise MemopsError(f"{where}: {refusal(model)}")
    return _PINHOLES[model]


def _camera(model: str, values: Sequence[float], where: str) -> _Camera:
    """`values` are the width, the height, and the model's parameters."""
    focals, count = _pinhole(model, where)
    if len(values) != 2 + count or not np.isfinite(values).all() or min(values[:2]) < 1:
        raise MemopsError(f"{where}: a {model} camera needs a width, a height and {count} parameters")
    width, height, *parameters = values
    fx, fy = parameters[0], parameters[focals - 1]
    cx, cy, *distortion = parameters[focals:]
    if min(fx, fy) <= 0:
        raise MemopsError(f"{where}: the focal length is not positive")
    lens = np.array([fx / width, fy / height, cx / width, cy / height])
    return _Camera(lens, (int(height), int(width)), coefficients(distortion, where))


def _text_images(path: Path) -> Iterator[_Image]:
    for line, text in read_lines(path):
        # A line of 2D points has only numbers, in threes. It may be empty, so its place says nothing.
        if is_comment(text) or (len(text.split()) % 3 == 0 and re.fullmatch(r"[-+.\deE\s]*", text)):
            continue
        fields = text.strip().split(maxsplit=9)
        if len(fields) < 10:
            raise MemopsError(f"{path}, line {line}: expected IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID NAME")
        _, *pose, camera = numbers(fields[:9], path, line)
        yield _Image(fields[9], camera, pose)


def _text_cameras(path: Path) -> Iterator[tuple[float, _Camera]]:
    for line, text in read_lines(path):
        if is_comment(text):
            continue
        fields = text.split()
        if len(fields) < 4:
            raise MemopsError(f"{path}, line {line}: expected CAMERA_ID MODEL WIDTH HEIGHT PARAMS")
        key, *values = numbers([fields[0], *fields[2:]], path, line)
        yield key, _camera(fields[1].upper(), values, f"{path}, line {line}")


def _unpack(file: BinaryIO, fields: str) -> tuple[Any, ...]:
    content = file.read(struct.calcsize(fields))
    if len(content) < struct.calcsize(fields):
        raise MemopsError(f"{file.name}: is cut off, or is not COLMAP's. Copy it again.")
    return struct.unpack(fields, content)


def _binary_images(path: Path) -> Iterator[_Image]:
    length = path.stat().st_size
    with path.open("rb") as file:
        (count,) = _unpack(file, "<Q")
        for _ in range(count):
            _, *pose, camera = _unpack(file, "<I7dI")
            start = file.tell()
            name = file.read(_LONGEST_NAME).partition(b"\0")[0]
            file.seek(start + len(name) + 1)
            (points,) = _unpack(file, "<Q")
            if file.tell() + points * _POINT_BYTES > length:
                raise MemopsError(f"{path}: is cut off, or is not COLMAP's. Copy it again.")
            file.seek(points * _POINT_BYTES, 1)
            yield _Image(name.decode(errors="replace"), camera, pose)


def _binary_cameras(path: Path) -> Iterator[tuple[float, _Camera]]:
    with path.open("rb") as file:
        (count,) = _unpack(file, "<Q")
        for _ in range(count):
            key, number, width, height = _unpack(file, "<IIQQ")
            model = _MODELS[number] if number < len(_MODELS) else f"model {number}"
            parameters = _unpack(file, f"<{_pinhole(model, str(path)).parameters}d")
            yield key, _camera(model, [width, height, *parameters], str(path))


def _images_file(path: Path) -> Path:
    """From the file, its model's folder, or a folder above that holds one model, as sparse/ holds sparse/0."""
    if path.is_file():
        return path
    if not path.is_dir():
        raise MemopsError(f"{path}: no such file or folder")
    for folders in ([path], layout.visible(path), layout.visible(path / "sparse")):
        models = {}
        for folder in folders:
            for name in ("images.bin", "images.txt"):  # the text wins, since it is the one that people edit
                if (file := order.in_any_case(folder / name)).is_file():
                    models[folder] = file
        if len(models) > 1:
            raise MemopsError(f"{path}: holds {len(models)} models. Give one of them, such as {next(iter(models))}.")
        if models:
            return models.popitem()[1]
    raise MemopsError(f"{path}: has no images.txt or images.bin")


def read_colmap(path: Path, reading: Reading = _READING, lenses: bool = True) -> Poses:
    """A model's images in the order of their names, with the `lenses` of the cameras file beside them."""
    path = _images_file(path)
    binary = path.suffix.lower() == ".bin"
    images = order.in_order(_binary_images(path) if binary else _text_images(path), lambda image: image.name)
    if not images:
        raise MemopsError(f"{path}: has no images")
    rows = np.array([image.pose for image in images])
    matrices = from_quaternions(rows[:, [1, 2, 3, 0]], rows[:, 4:], path)
    poses = Poses(c2w=reading.to_c2w(matrices, path), names=[image.name for image in images])

    beside = order.in_any_case(path.with_name("cameras.bin" if binary else "cameras.txt"))
    if not lenses or not beside.exists():
        return poses
    cameras = dict(_binary_cameras(beside) if binary else _text_cameras(beside))
    if unknown := {image.camera for image in images} - set(cameras):
        raise MemopsError(f"{beside}: has no camera {min(unknown):g}")
    used = [cameras[image.camera] for image in images]
    return poses.with_lenses(Lenses(*map(np.array, zip(*used))), beside)
