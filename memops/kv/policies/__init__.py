"""The built-in cache policies, one file each."""

from .camera import Camera
from .deep_forcing import DeepForcing
from .full import Full
from .infinity_rope import InfinityRope
from .loci import Loci
from .memflow import MemFlow
from .memory import Memory
from .rolling_sink import RollingSink
from .sink import Sink
from .uniform import Uniform
from .window import Window
from .worldkv import WorldKV

POLICIES: dict[str, type] = {
    "full": Full,
    "window": Window,
    "sink": Sink,
    "uniform": Uniform,
    "camera": Camera,
    "rolling-sink": RollingSink,
    "infinity-rope": InfinityRope,
    "deep-forcing": DeepForcing,
    "memflow": MemFlow,
    "worldkv": WorldKV,
    "loci": Loci,
    "memory": Memory,
}
