"""Weight formats. Each defines its packed layout, the encoding of activations, and the arithmetic of one step."""
