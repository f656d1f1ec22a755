"""The program behind `scripts/gpu`."""
