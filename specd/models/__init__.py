"""Parses config.json, for every backend and for planning. The daemon imports this, so it loads no NumPy or torch."""
