"""Causal video models, which generate a block of latents at a time from a cache of keys and values."""
