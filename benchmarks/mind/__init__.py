"""The command line: a file a command, which declares its flags and calls the harness."""
