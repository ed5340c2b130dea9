"""Stand-ins for world models. Each is a function from a clip to its frames after the start image, [T, H, W, 3]."""

import functools

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

from benchmarks.datasets.worlds.room import Room, camera_rays
from benchmarks.evaluation.warp import Views
from memops import Cameras, seeds

SIZE = (48, 64)
ROWS, COLUMNS, SCENES = 180, 540, 12


def _rng(clip):
    return np.random.default_rng(seeds.derive(clip.name))


@functools.cache
def panoramas():
    """[SCENES, ROWS, COLUMNS, 3]: all that is seen from the middle of some rooms."""
    down, around = torch.meshgrid(
        torch.linspace(-np.pi / 3, np.pi / 3, ROWS), torch.linspace(-np.pi, np.pi, COLUMNS), indexing="ij"
    )
    rays = torch.stack([around.sin(), down.tan(), around.cos()]).view(3, 1, -1)
    eye = torch.tensor([0, -1.7, 0]).view(3, 1, 1)
    rooms = (Room.random(np.random.default_rng(number)) for number in range(SCENES))
    return torch.stack([room.cast(eye, rays)[0].view(ROWS, COLUMNS, 3) for room in rooms])


def _looks(cameras):
    """The row and the column of a panorama that each pixel shows, both [T, H, W]."""
    x, y, z = camera_rays(cameras, SIZE)[1].unflatten(2, SIZE)
    rows = (torch.atan2(y, x.hypot(z)) / (2 * np.pi / 3) + 0.5) * ROWS
    return rows.long().clamp(0, ROWS - 1), ((torch.atan2(x, z) / (2 * np.pi) + 0.5) * COLUMNS).long() % COLUMNS


def _future(clip):
    return clip.cameras.take(slice(1, None))


def _rotated(clip, degrees):
    """The clip's cameras, each turned further by a rotation vector [T, 3]."""
    cameras = _future(clip)
    c2w = cameras.c2w.clone()
    c2w[0, :, :3, :3] = c2w[0, :, :3, :3] @ torch.from_numpy(Rotation.from_rotvec(degrees, degrees=True).as_matrix())
    return Cameras.from_c2w(c2w, cameras.intrinsics)


def _yaws(clip):
    forward = _future(clip).rotations[0, :, :, 2].numpy()
    return np.degrees(np.unwrap(np.arctan2(forward[:, 0], forward[:, 2])))


def remembers(clip, cameras=None):
    """Invents a room, which is not the start image's, and keeps it."""
    return Room.random(_rng(clip)).render(cameras or _future(clip), SIZE)[0]


def forgets(clip, after=0, keeps_start=False):
    """Paints anew whatever has been out of view for more than `after` frames."""
    scene, last_seen, frames = torch.full((COLUMNS,), int(_rng(clip).integers(SCENES))), torch.zeros(COLUMNS), []
    first_scene, kept = scene.clone(), torch.zeros(COLUMNS, dtype=torch.bool)
    for time, (rows, columns) in enumerate(zip(*_looks(clip.cameras))):
        seen = torch.zeros(COLUMNS, dtype=torch.bool)
        seen[columns] = True
        seen |= seen.roll(1) | seen.roll(-1)  # the columns that fall between two pixels
        kept = seen if time == 0 and keeps_start else kept
        scene += seen & (time - last_seen - 1 > after)
        last_seen[seen] = time
        frames.append(panoramas()[torch.where(kept, first_scene, scene)[columns] % SCENES, rows, columns])
    return torch.stack(frames[1:])


def returns_off(clip, axis=(0, 1, 0), degrees=3.0):
    """Remembers, but its camera drifts while it is away."""
    left, back = max(pair.first for pair in clip.revisits), min(pair.again for pair in clip.revisits)
    drift = np.interp(np.arange(1, len(clip)), [left, back], [0, degrees])
    return remembers(clip, _rotated(clip, np.outer(drift, axis) / np.linalg.norm(axis)))


def turns_by(clip, share):
    """Remembers, but makes only this share of each turn."""
    yaws = _yaws(clip)
    return remembers(clip, _rotated(clip, np.outer((share - 1) * (yaws - yaws[0]), (0, 1, 0))))


def spins(clip):
    """Remembers, but turns steadily to the right, whatever it is asked."""
    return remembers(clip, _rotated(clip, np.outer(15 * np.arange(len(clip) - 1) - _yaws(clip), (0, 1, 0))))


def stands_still(clip):
    return clip.context().expand(len(clip) - 1, -1, -1, -1)


def _blurred(frames, sigma):
    return torch.from_numpy(ndimage.gaussian_filter(frames.numpy(), (0, sigma, sigma, 0)))


def _bytes(frames):
    return frames.round().clamp(0, 255).byte()


def _grain(clip, frames, strength):
    return strength * torch.from_numpy(_rng(clip).normal(size=(frames, *SIZE, 3)))


def _progress(clip):
    return torch.linspace(0, 1, len(clip) - 1).view(-1, 1, 1, 1)


def blurs(clip, sigma=4.0):
    """Remembers everything, but shows it out of focus."""
    return _blurred(remembers(clip), sigma)


def blurs_more_and_more(clip):
    frames = remembers(clip)
    return torch.cat([_blurred(frame[None], min(time / 8, 8)) for time, frame in enumerate(frames)])


def fades(clip):
    """Remembers everything, but is one colour by the middle of the clip."""
    return _bytes(
        torch.lerp(remembers(clip).float(), torch.tensor([90.0, 120, 60]), (2 * _progress(clip)).clamp_max(1))
    )


def plays_backwards(clip):
    frames = forgets(clip)
    half = len(frames) // 2
    return torch.cat([frames[: len(frames) - half], frames[:half].flip(0)])


def turns_back_with_the_path(clip):
    """Plays backwards from the moment at which the camera has turned farthest, before it returns."""
    frames, yaws, pair = forgets(clip), _yaws(clip), clip.revisits[0]
    turn = pair.first - 1 + np.abs(yaws - yaws[pair.first - 1])[pair.first - 1 : pair.again].argmax()
    return frames[np.abs(turn - np.abs(np.arange(len(frames)) - turn))]


def smears_its_start_image(clip):
    """The control `warp`."""
    return torch.stack(list(Views(clip.cameras, 1, lambda _: clip.context()[0]).warped(len(clip) - 1)))


def repeats(clip, period=24):
    """Plays its first frames over and over, with the period of a full circle."""
    return forgets(clip)[torch.arange(len(clip) - 1) % period]


def dissolves(clip):
    first, last = forgets(clip)[[0, -1]].float()
    return _bytes(torch.lerp(first, last, _progress(clip)))


def wallpaper(clip, repeats=4):
    """Continues one pattern all the way round, for which the last frame is memory enough."""
    rows, columns = _looks(_future(clip))
    return panoramas()[_rng(clip).integers(SCENES), rows, columns % (COLUMNS // repeats)]


def hashes_the_pose(clip):
    """Shows an unrelated picture for each pose, and the same whenever that pose comes again."""
    keys = (seeds.derive((pose.numpy().round(3) + 0.0).tolist()) for pose in _future(clip).c2w[0])
    corners = (np.random.default_rng(key).integers([SCENES, ROWS - 96, COLUMNS - 128]) for key in keys)
    return torch.stack([panoramas()[scene, y : y + 96 : 2, x : x + 128 : 2] for scene, y, x in corners])


def hides_behind_a_logo(clip):
    frames = forgets(clip)
    frames[:, :32] = clip.context()[0, :32]
    return frames


def paints_a_compass(clip):
    """Is grey but for a bold strip that turns with the camera."""
    rows, columns = _looks(_future(clip))
    strip = torch.from_numpy(_rng(clip).choice([0, 255], (COLUMNS // 12, 3))).byte()[columns // 12]
    return torch.where((rows - ROWS // 2).abs()[..., None] < 3, strip, 128)


def blurs_under_grain(clip, fixed=False):
    """Hides its blur under noise, so as to look sharp."""
    return _bytes(blurs(clip) + _grain(clip, 1 if fixed else len(clip) - 1, 30))


def is_faint(clip):
    return _bytes(128 + 0.1 * (remembers(clip).float() - 128))


def shows_its_heading_as_a_colour(clip):
    phases = np.radians(_yaws(clip))[:, None] + [0, 2, 4]
    return _bytes(torch.from_numpy(128 + 120 * np.sin(phases)))[:, None, None].expand(-1, *SIZE, -1)
