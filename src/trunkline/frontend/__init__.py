"""What the server and `LLM` share: one kind of request, its checks, and its way through the engine."""
