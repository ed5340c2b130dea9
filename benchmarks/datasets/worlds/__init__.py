"""The built-in world. It is not MIND."""
