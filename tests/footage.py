"""Footage of a known room, and its cameras as other tools would write them."""

import json
import struct

import numpy as np
import torch
from helpers import mind
from PIL import Image
from scipy.spatial.transform import Rotation

from benchmarks.datasets.records import load_clip
from memops import Cameras

SIZE = (24, 32)
K = np.array([[26.0, 0, 15.6], [0, 26.5, 12.2], [0, 0, 1]])
MATRICES = ["--format", "matrices", "--axes", "opencv", "--units", "m", "--fov", 65]
_WAVES = np.random.default_rng(0).normal(0, 1.2, (3, 3, 2))


def stroll(count, seed=0, speed=1.0):
    """[count, 4, 4]: a camera that pans, tilts, rolls and drifts, from a slanted start."""
    rng = np.random.default_rng(seed)
    time = speed * np.arange(count)[:, None]
    angles = rng.uniform(-40, 40, 3) + [2.5, 0, 0] * time + [6, 6, 3] * np.sin(time / 4 + rng.uniform(0, 6, 3))
    c2w = np.tile(np.eye(4), (count, 1, 1))
    c2w[:, :3, :3] = Rotation.from_euler("YXZ", angles, degrees=True).as_matrix()
    c2w[:, :3, 3] = [0.8, 0.1, 0.8] * np.sin(time / 12 + rng.uniform(0, 6, 3))
    return c2w


def render(c2w, k=K, size=SIZE):
    """Frames [T, H, W, 3] and z-depth [T, H, W] inside a painted ball of 3 m radius. `k` is in pixels."""
    v, u = np.mgrid[: size[0], : size[1]] + 0.5
    return trace(c2w, np.einsum("jk,khw->jhw", np.linalg.inv(k), np.stack([u, v, np.ones_like(u)])))


def trace(c2w, directions):
    """As `render`, along each pixel's direction [3, H, W] in the camera, whose z is 1."""
    rays = np.einsum("tij,jhw->thwi", c2w[:, :3, :3], directions)
    eyes = c2w[:, None, None, :3, 3]
    a, b, c = (rays * rays).sum(-1), (rays * eyes).sum(-1), (eyes * eyes).sum(-1) - 9
    depth = (np.sqrt(b * b - a * c) - b) / a
    paint = np.sin(np.einsum("thwi,icn->thwcn", eyes + depth[..., None] * rays, _WAVES) * 2).mean(-1)
    return (127.5 + 127 * paint).round().astype(np.uint8), depth


def pixel_matrix(clip):
    fx, fy, cx, cy = clip.cameras.intrinsics[0, 0].numpy() * np.tile(clip.footage.info.size[::-1], 2)
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])


def cameras(c2w, k=K, size=SIZE):
    return Cameras.from_c2w(c2w, k[[0, 1, 0, 1], [0, 1, 2, 2]] / np.tile(size[::-1], 2))


def pixels(clip):
    return torch.stack(list(clip.pixels())).numpy()


def save_images(folder, frames, names=None, **options):
    folder.mkdir(parents=True, exist_ok=True)
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(folder / (f"{number}.png" if names is None else names[number]), **options)
    return folder


def quaternion_rows(matrices):
    """tx ty tz qx qy qz qw"""
    return np.hstack([matrices[:, :3, 3], Rotation.from_matrix(matrices[:, :3, :3]).as_quat()])


def save_matrices(path, matrices):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, matrices.reshape(len(matrices), -1))
    return path


def save_tum(path, c2w, times=None):
    times = np.arange(len(c2w)) / 30 if times is None else times
    np.savetxt(path, np.column_stack([times, quaternion_rows(c2w)]), header="timestamp tx ty tz qx qy qz qw")
    return path


def save_colmap(folder, c2w, names=None, k=K, size=SIZE, binary=False, model=("PINHOLE", 1), distortion=()):
    """The images are listed backwards, and every other one has 2D points."""
    folder.mkdir(parents=True, exist_ok=True)
    names = names or [f"{number}.png" for number in range(len(c2w))]
    lens = [*k[[0, 1, 0, 1], [0, 1, 2, 2]].tolist(), *distortion]
    images = list(enumerate(zip(names, quaternion_rows(np.linalg.inv(c2w))[:, [6, 3, 4, 5, 0, 1, 2]].tolist())))[::-1]
    if binary:
        content = struct.pack("<Q", len(images))
        for n, (name, row) in images:
            content += struct.pack("<i7di", n + 1, *row, 7) + name.encode() + b"\0"
            content += struct.pack("<Q", n % 2) + struct.pack("<ddq", 1.5, 2.5, -1) * (n % 2)
        (folder / "images.bin").write_bytes(content)
        (folder / "cameras.bin").write_bytes(struct.pack(f"<QiiQQ{len(lens)}d", 1, 7, model[1], *size[::-1], *lens))
        return folder
    lines = [f"{n + 1} {' '.join(map(str, row))} 7 {name}\n{'1.5 2.5 -1 ' * (n % 2)}\n" for n, (name, row) in images]
    (folder / "images.txt").write_text("# Image list with two lines of data per image:\n" + "".join(lines), "utf-8")
    (folder / "cameras.txt").write_text(f"7 {model[0]} {size[1]} {size[0]} {' '.join(map(str, lens))}\n")
    return folder


def save_transforms(path, c2w, k=K, size=SIZE, **extra):
    frames = [
        {"file_path": f"./images/{number}", "transform_matrix": (matrix * [1, -1, -1, 1]).tolist()}
        for number, matrix in enumerate(c2w)
    ]
    lens = {"fl_x": k[0, 0], "fl_y": k[1, 1], "cx": k[0, 2], "cy": k[1, 2], "w": size[1], "h": size[0]}
    path.write_text(json.dumps(lens | extra | {"frames": frames}))
    return path


def save_realestate10k(path, c2w, k=K, size=SIZE, times=None):
    times = 195562033 + 33367 * np.arange(len(c2w)) if times is None else times
    lens = np.tile([*cameras(c2w, k, size).intrinsics[0, 0].tolist(), 0, 0], (len(c2w), 1))
    rows = np.column_stack([times, lens, np.linalg.inv(c2w)[:, :3].reshape(-1, 12)])
    np.savetxt(path, rows, header="https://www.youtube.com/watch?v=XXXXXXXXXXX", comments="")
    return path


def imported(source, poses, *flags, out, name="a"):
    """The clip that a successful import gives."""
    assert mind("import", source, "--poses", poses, *flags, "--split", "mem_test", "--name", name, "--out", out) == 0
    return load_clip(out / "1st_data/test/mem_test" / name, "1st")


def refusal(capsys, source, poses, *flags, out):
    """The one line of an import that fails, and leaves no clip."""
    assert mind("import", source, "--poses", poses, *flags, "--name", "refused", "--out", out) == 2
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error: ")]
    assert not list(out.glob("**/refused")) and not list(out.glob(".draft*"))
    return line


def warnings(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning: ")]
