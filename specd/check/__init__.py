"""`specd check`: compares the output of a deployment with a reference, and speculative with plain decoding."""
