"""OpenAI's Chat Completions and Completions formats."""
