"""Draft heads, which predict tokens from the hidden states of the target. Each kind is one module."""
