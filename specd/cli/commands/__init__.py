"""One module for each subcommand, and helper modules whose slow imports are deferred until the subcommand runs."""
