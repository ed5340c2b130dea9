"""A program that stands in for a public world model. It reads a path as that model does, and remembers perfectly.

It shares no code with memops, so a mistake in a form's axes, units or timing shows in its scores.
"""

import argparse
import json
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import av
import numpy as np
from PIL import Image


def read_plain(path, size):
    return np.load(path / "poses.npy"), np.load(path / "intrinsics.npy")[0] / np.tile(size, 2)


def read_lingbot(path, size):
    poses = np.load(path / "poses.npy")
    assert len(poses) % 4 == 1
    return poses, np.load(path / "intrinsics.npy")[0] / [832, 480, 832, 480]


def read_worldplay(path, size):
    assert path.suffix == ".json"
    latents = list(json.loads(path.read_text()).values())
    poses, k = np.array([latent["extrinsic"] for latent in latents]), latents[0]["K"]
    assert len(poses) % 4 == 0 and np.allclose(poses[0], np.eye(4))
    between = [a + (b - a) * step / 4 for a, b in pairwise(poses) for step in range(4)]
    return np.array([*between, poses[-1]]), np.array([k[0][0] / (2 * k[0][2]), k[1][1] / (2 * k[1][2]), 0.5, 0.5])


def frames(poses, lens, size, seed):
    """Views of coloured tiles, infinitely far away."""
    tiles = np.random.default_rng(seed).integers(256, size=(18, 36, 3), dtype=np.uint8)
    u, v = np.meshgrid(*((np.arange(side) + 0.5) / side for side in size))
    rays = np.stack([(u - lens[2]) / lens[0], (v - lens[3]) / lens[1], np.ones_like(u)], -1)
    for pose in poses:
        x, y, z = np.moveaxis(rays @ pose[:3, :3].T, -1, 0)
        down, around = np.degrees(np.arctan2(y, np.hypot(x, z))), np.degrees(np.arctan2(x, z))
        yield tiles[np.floor(down / 10).astype(int), np.floor(around / 10).astype(int)]


def write(path, pictures, size):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=24, options={"crf": "10", "preset": "ultrafast"})
        stream.width, stream.height = size
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())


def main(words=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("form")
    for flag in ("--image", "--path", "--save", "--calls", "--hang-at"):
        parser.add_argument(flag, type=Path)
    for flag in ("--frames", "--seed", "--drop"):
        parser.add_argument(flag, type=int, default=0)
    parser.add_argument("--prompt")
    args = parser.parse_args(words)
    print("loading weights", flush=True)
    if args.calls:
        with args.calls.with_suffix(".log").open("a", encoding="utf-8") as calls:
            print(json.dumps([args.image.parent.name, args.prompt]), file=calls)
    if args.hang_at and (args.hang_at / args.image.parent.name).exists():
        worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
        (args.hang_at / "worker").write_text(str(worker.pid))
        time.sleep(120)
    size = Image.open(args.image).size
    poses, lens = {"plain": read_plain, "lingbot": read_lingbot, "worldplay": read_worldplay}[args.form](
        args.path, size
    )
    assert len(poses) == args.frames, f"{len(poses)} poses for {args.frames} frames"
    save = args.save / "gen.mp4" if args.form == "worldplay" else args.save
    write(save, frames(poses[: len(poses) - args.drop], lens, size, args.seed), size)


if __name__ == "__main__":
    main()
