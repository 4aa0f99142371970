"""The routes of embedding and rerank models."""
