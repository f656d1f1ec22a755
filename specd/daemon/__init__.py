"""The daemon, which plans the deployment, supervises the two workers, and converts between text and tokens."""
