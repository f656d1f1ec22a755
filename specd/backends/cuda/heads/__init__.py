"""Runs draft heads, with the layers and the KV cache of any other model."""
