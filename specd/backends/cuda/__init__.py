"""The backend for NVIDIA GPUs. Its kernels are in Triton, and torch provides memory, streams and graphs."""
