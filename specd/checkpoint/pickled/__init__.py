"""Reads the file that `torch.save` writes, the only weight file of many draft heads. Only `reader` loads NumPy."""
