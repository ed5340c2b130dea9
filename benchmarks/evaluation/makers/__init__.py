"""How each kind of row makes its videos: a file a kind."""
