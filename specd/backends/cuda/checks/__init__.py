"""The checks that a model passes on its device before it serves: agreement with torch, and batch invariance."""
