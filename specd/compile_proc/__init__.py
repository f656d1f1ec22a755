"""The worker process of `specd compile`. It has the environment of the model's usual worker, but claims no device."""
