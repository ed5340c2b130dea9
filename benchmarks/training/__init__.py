"""Training, the same for every memory."""
