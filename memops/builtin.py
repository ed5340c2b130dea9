"""The plugin that holds everything memops ships."""

from .kv.policies import POLICIES
from .objectives.geometry import Geometry
from .objectives.geometry_forcing import GeometryForcing
from .operators import MEMORIES
from .registry import Lazy, hookimpl


@hookimpl
def memops_operators() -> dict[str, type]:
    return MEMORIES


@hookimpl
def memops_policies() -> dict[str, type]:
    return POLICIES


@hookimpl
def memops_objectives() -> dict[str, type]:
    return {"geometry": Geometry, "geometry-forcing": GeometryForcing}


@hookimpl
def memops_teachers() -> dict[str, Lazy]:
    return {
        "oracle": Lazy("teachers.oracle", "Oracle"),
        "colour": Lazy("teachers.oracle", "Colour"),
        "dinov2": Lazy("teachers.dinov2", "Dinov2"),
        "vggt": Lazy("teachers.vggt", "Vggt"),
        "depth-anything": Lazy("teachers.depth_anything", "DepthAnything"),
    }


@hookimpl
def memops_backbones() -> dict[str, Lazy]:
    return {"wan": Lazy("backbones.wan", "Wan")}


@hookimpl
def memops_codecs() -> dict[str, Lazy]:
    return {
        "wan": Lazy("backbones.wan_vae", "WanVae"),
        "thumbnail": Lazy("backbones.thumbnail", "Thumbnail"),
        "learned": Lazy("backbones.autoencoder", "Autoencoder"),
    }


@hookimpl
def memops_estimators() -> dict[str, Lazy]:
    return {
        "direct": Lazy("benchmarks.evaluation.estimators.direct", "Direct"),
        "vipe": Lazy("benchmarks.evaluation.estimators.external", "Vipe"),
        "depth-anything-3": Lazy("benchmarks.evaluation.estimators.external", "DepthAnything3"),
    }


@hookimpl
def memops_datasets() -> dict[str, Lazy]:
    return {
        "room": Lazy("benchmarks.datasets.worlds.clips", "RoomWorld"),
        "walls": Lazy("benchmarks.datasets.worlds.walls", "Walls"),
        "gap": Lazy("benchmarks.datasets.worlds.gap", "Gap"),
        "change": Lazy("benchmarks.datasets.worlds.change", "Change"),
        "noise": Lazy("benchmarks.datasets.worlds.noise", "Noise"),
        "parallax": Lazy("benchmarks.datasets.worlds.parallax", "Parallax"),
        "light": Lazy("benchmarks.datasets.worlds.light", "Light"),
        "scale": Lazy("benchmarks.datasets.worlds.scale", "Scale"),
        "suite": Lazy("benchmarks.datasets.worlds.suite", "Suite"),
        "loops": Lazy("benchmarks.datasets.loops", "Loops"),
        "doom": Lazy("benchmarks.datasets.doom", "Doom"),
    }


@hookimpl
def memops_metrics() -> dict[str, Lazy]:
    return {
        "mse": Lazy("benchmarks.evaluation.metrics.pixels", "Mse"),
        "psnr": Lazy("benchmarks.evaluation.metrics.pixels", "Psnr"),
        "task_psnr": Lazy("benchmarks.evaluation.metrics.pixels", "TaskPsnr"),
        "correlation": Lazy("benchmarks.evaluation.metrics.correlation", "Correlation"),
        "ssim": Lazy("benchmarks.evaluation.metrics.ssim", "Ssim"),
        "lpips": Lazy("benchmarks.evaluation.metrics.perceptual", "LpipsMetric"),
        "dino": Lazy("benchmarks.evaluation.metrics.perceptual", "DinoMetric"),
        "rpe": Lazy("benchmarks.evaluation.metrics.motion", "RelativePoseError"),
        "reprojection": Lazy("benchmarks.evaluation.metrics.motion", "ReprojectionScore"),
        "consistency": Lazy("benchmarks.evaluation.metrics.consistency", "Consistency"),
    }


@hookimpl
def memops_models() -> dict[str, Lazy]:
    return {
        "sana-wm": Lazy("benchmarks.evaluation.models.sana_wm", "SanaWm"),
        "command": Lazy("benchmarks.evaluation.models.command", "Command"),
    }
