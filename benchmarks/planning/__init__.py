"""Turns a request into frozen settings, clips and rows."""
