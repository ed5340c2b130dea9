"""Digests of what a result rests on, and which of them are equivalent."""
