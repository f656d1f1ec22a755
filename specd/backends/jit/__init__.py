"""Compiles Python functions to native code with Numba, and caches it on disk. The cpu backend and lookup use it."""
