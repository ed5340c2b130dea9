"""Other people's whole world models, from frames and cameras to frames."""
