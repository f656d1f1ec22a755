"""A stand-in: the tests need only that it can be imported."""
