"""A model's predicted frames, in the forms that models write them."""

from pathlib import Path

from memops import MemopsError

from . import layout, video
from .clip import Footage, VideoFile
from .formats import images


def open_prediction(path: Path) -> Footage:
    """A video, or a folder that holds `video.mp4`, one other .mp4, or an image a frame.

    Images state no frame rate, so their `info.fps` is 0.
    """
    if not path.is_dir():
        return VideoFile(path, video.probe(path))
    if (path / "video.mp4").exists():
        return open_prediction(path / "video.mp4")
    videos = [file for file in layout.visible(path) if file.suffix.lower() == ".mp4" and file.is_file()]
    if len(videos) > 1:
        raise MemopsError(f"{path}: has {len(videos)} videos. Name the prediction video.mp4.")
    if videos:
        return open_prediction(videos[0])
    if not (files := images.find(path)):
        raise MemopsError(f"{path}: has no video.mp4 and no images. Generate it.")
    return images.ImageFiles(files)
