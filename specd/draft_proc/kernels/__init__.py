"""The native code of the draft process: draft trees, their calibration, and lookup. `loader` compiles it."""
