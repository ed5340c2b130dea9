"""The built-in training-only losses."""
