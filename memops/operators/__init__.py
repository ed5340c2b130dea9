"""The built-in memories, one file each."""

from .context_as_memory import ContextAsMemory
from .framepack import FramePack
from .gim import Gim
from .recent import Recent
from .ssm import Ssm
from .sweep import Sweep
from .uniform import Uniform

MEMORIES: dict[str, type] = {
    "gim": Gim,
    "context-as-memory": ContextAsMemory,
    "framepack": FramePack,
    "ssm": Ssm,
    "sweep": Sweep,
    "uniform": Uniform,
    "recent": Recent,
}
