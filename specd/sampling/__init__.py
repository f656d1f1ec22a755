"""Token selection shared by the target and draft processes: sampling, penalties and grammar masks."""
