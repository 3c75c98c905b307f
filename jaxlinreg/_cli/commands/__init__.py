"""One module for each subcommand, with a `run(options, outputs)`."""
