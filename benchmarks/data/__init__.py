"""Clips, videos and poses, as they are kept on disk."""
