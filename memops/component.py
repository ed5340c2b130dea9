"""What every kind of component has."""

from typing import Any, ClassVar

from . import sources
from .config import NoSettings


class Component:
    """A class that a plugin can supply. It names its frozen attrs settings as `Config`."""

    Config: ClassVar[type] = NoSettings

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        sources.remember(cls)  # now, since its file may be saved again while it runs
