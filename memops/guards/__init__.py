"""Checks of what passes between a model and a plugin, and of the numbers that users hand in."""
