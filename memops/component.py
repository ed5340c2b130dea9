"""What every kind of component has."""

from typing import ClassVar

from .config import NoSettings


class Component:
    """A class that a plugin can supply. It names its frozen attrs settings as `Config`."""

    Config: ClassVar[type] = NoSettings
