"""The built-in memories, one file each."""

from .context_as_memory import ContextAsMemory
from .framepack import FramePack
from .gim import Gim
from .mosaic import Mosaic
from .recent import Recent
from .sink import Sink
from .ssm import Ssm
from .survey import Survey
from .sweep import Sweep
from .ttt import Ttt
from .uniform import Uniform
from .vmem import Vmem
from .worldplay import WorldPlay

MEMORIES: dict[str, type] = {
    "gim": Gim,
    "context-as-memory": ContextAsMemory,
    "framepack": FramePack,
    "ssm": Ssm,
    "sink": Sink,
    "worldplay": WorldPlay,
    "vmem": Vmem,
    "mosaic": Mosaic,
    "ttt": Ttt,
    "sweep": Sweep,
    "survey": Survey,
    "uniform": Uniform,
    "recent": Recent,
}
