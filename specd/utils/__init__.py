"""Helpers that depend on no other part of specd than its errors."""
