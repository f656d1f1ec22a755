"""The backends that run a model's forward pass, and the protocol that they implement."""
