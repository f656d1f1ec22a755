"""What the cpu and cuda backends share: they run a ModelConfig with their own kernels."""
