"""Drafting with a model whose tokenizer differs from that of the target. The two share only the bytes of the text."""
