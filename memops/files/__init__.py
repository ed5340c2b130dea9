"""Atomic files, the hub, and what earlier releases and the GIM-World authors stored."""
