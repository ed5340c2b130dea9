"""The report's charts and maps."""

from .maps import path_map

__all__ = ["path_map"]
