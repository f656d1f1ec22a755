"""The logits of a forward pass, which stay on the device: top tokens, log-probabilities and sampling."""
