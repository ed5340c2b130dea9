"""Clips, and the data sets that supply them."""
