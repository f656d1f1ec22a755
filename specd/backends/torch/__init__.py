"""The torch backend, which runs any causal language model of transformers on CUDA or the CPU."""
