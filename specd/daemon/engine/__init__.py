"""The lifecycle of a request in the daemon: admission, tokenization, queueing and output processing."""
