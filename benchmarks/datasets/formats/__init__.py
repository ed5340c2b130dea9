"""A reader for each format of poses. `poses.FORMATS` lists them."""
