"""The tables and figures that the manual publishes: what is run for them, its stored scores, and their layout."""
