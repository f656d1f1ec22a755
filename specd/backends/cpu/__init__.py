"""The `cpu` backend, on NumPy and Numba. A token's logits are bitwise independent of the rest of its batch."""
