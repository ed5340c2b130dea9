"""The built-in memories, one file each."""
