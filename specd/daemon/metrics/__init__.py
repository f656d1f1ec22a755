"""The statistics of the daemon, and their export to Prometheus."""
