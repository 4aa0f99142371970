"""What the server and `LLM` share: checking and preparing a request, and collecting the engine's output."""
