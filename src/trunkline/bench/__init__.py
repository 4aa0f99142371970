"""Load generators for any OpenAI-compatible server, and the trace simulator."""
