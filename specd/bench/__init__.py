"""Benchmarks speculative decoding against plain decoding and another server, on the user's prompts."""
