"""JSON Schema: compilation to a grammar, and validation of values."""
