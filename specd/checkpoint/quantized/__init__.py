"""Reads the quantized safetensors formats. `config` loads no NumPy, so that the daemon can import it."""
