"""Runs a plan: decides what is stale, and which process makes it."""
