"""MIND's protocol, its experiments and the command line."""
