"""Everything that planning knows about AWS Neuron devices."""
