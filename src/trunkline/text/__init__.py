"""Text to tokens and back: the tokenizer, the chat template and stop strings."""
