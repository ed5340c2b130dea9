"""One module for each subcommand, with its `main(args)`, which returns the exit status."""
