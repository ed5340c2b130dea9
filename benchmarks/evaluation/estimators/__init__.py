"""Cameras and depth from video."""
