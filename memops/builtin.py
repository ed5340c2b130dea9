"""The plugin that holds everything memops ships."""

from .objectives.geometry import Geometry
from .objectives.geometry_forcing import GeometryForcing
from .operators.context_as_memory import ContextAsMemory
from .operators.framepack import FramePack
from .operators.gim import Gim
from .operators.recent import Recent
from .operators.ssm import Ssm
from .operators.sweep import Sweep
from .operators.uniform import Uniform
from .registry import Lazy, hookimpl


@hookimpl
def memops_operators() -> dict[str, type]:
    return {
        "gim": Gim,
        "context-as-memory": ContextAsMemory,
        "framepack": FramePack,
        "ssm": Ssm,
        "sweep": Sweep,
        "uniform": Uniform,
        "recent": Recent,
    }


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
    return {"wan": Lazy("backbones.wan_vae", "WanVae"), "thumbnail": Lazy("backbones.thumbnail", "Thumbnail")}


@hookimpl
def memops_estimators() -> dict[str, Lazy]:
    return {
        "direct": Lazy("benchmarks.estimators.direct", "Direct"),
        "vipe": Lazy("benchmarks.estimators.external", "Vipe"),
        "depth-anything-3": Lazy("benchmarks.estimators.external", "DepthAnything3"),
    }
