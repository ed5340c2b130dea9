"""A video compared with its own earlier frames, where there is no true video."""
