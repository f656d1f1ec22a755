"""Starts the worker processes, detects crashes and hangs, and replaces the workers."""
