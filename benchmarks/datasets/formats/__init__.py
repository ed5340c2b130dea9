"""Readers of other tools' poses, lenses and images. `known.FORMATS` lists the formats, and `poses` reads any."""
