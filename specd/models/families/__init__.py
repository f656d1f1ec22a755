"""One module for each model family: its config defaults, its tensor names and the options of its layers."""
