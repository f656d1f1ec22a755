"""Code shared by the worker processes: start-up, prefix caching and the draft budget."""
