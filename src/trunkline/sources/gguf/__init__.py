"""A model in a GGUF file."""
