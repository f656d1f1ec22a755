"""Decides from the settings which backend, cores and KV cache capacity each model gets."""
