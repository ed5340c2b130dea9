"""Other tools' footage and poses, as clips."""
