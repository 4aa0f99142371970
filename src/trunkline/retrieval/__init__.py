"""Embedding and rerank models, each run by sentence-transformers in a process of its own."""
