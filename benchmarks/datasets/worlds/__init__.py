"""The built-in worlds, which are made from a seed. They are not MIND."""
