"""One module for each layer type, which adds its phases to a forward pass."""
