"""The layer types: each class holds the weights of a block, and launches its kernels."""
