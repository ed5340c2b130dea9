"""Settings, rows, provenance and the stages that take a row from clips to results."""
