"""The weight formats, and their transfer from a checkpoint to the device."""
