"""The report of clips with revisits: for how long each row remembers, and after which motions."""
