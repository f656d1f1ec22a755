"""Batch inference: input lines, output rows, and resuming from an earlier output."""
