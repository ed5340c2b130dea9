"""A function for each command. `memops.harness` exports them, and the command line calls them."""
