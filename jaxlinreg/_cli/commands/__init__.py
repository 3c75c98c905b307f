"""Each subcommand has a module here, with a `run(options, outputs)` that takes the flags and the files to write."""
