"""Rollouts, controls and their scores."""
