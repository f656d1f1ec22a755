"""The `specd` command: its entry point, and the input, output and option handling that subcommands share."""
