"""A causal model's key/value cache, and the policies that decide what stays in it."""

from .cache import KVCache
from .policy import CachePolicy
from .rotation import shift_in_time
from .views import Candidates, Held, Past, Usage

__all__ = ["CachePolicy", "Candidates", "Held", "KVCache", "Past", "Usage", "shift_in_time"]
