"""Settings: their declarations, validation, and loading from flags, variables and TOML."""
