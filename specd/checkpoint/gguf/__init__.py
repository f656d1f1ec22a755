"""Reads GGUF files, and presents them as checkpoints in the Hugging Face layout."""
