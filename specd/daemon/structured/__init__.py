"""Structured output: grammars for JSON schemas and tools, and the parsing and validation of outputs."""
