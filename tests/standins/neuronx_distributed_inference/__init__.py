"""A stand-in for NxD Inference 0.9. See neuron_standin."""
