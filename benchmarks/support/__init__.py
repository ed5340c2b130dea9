"""Messages, progress, collected errors and damaged files. Nothing here computes a result."""
