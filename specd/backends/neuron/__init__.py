"""The backends for AWS NeuronCores: `neuronx` on transformers-neuronx, and `nxd` on NxD Inference."""
