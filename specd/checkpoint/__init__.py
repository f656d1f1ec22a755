"""Locates, downloads, verifies and reads the files of a model."""
