"""The draft process, which proposes draft tokens. The target trusts none of them, and its crash loses no output."""
