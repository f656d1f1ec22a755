"""Text processing: the tokenizer, chat templates and stop strings."""
