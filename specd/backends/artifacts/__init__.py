"""Storage of what a backend compiles for a model: packed weights or graphs, with their manifest."""
