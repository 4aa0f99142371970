"""Trunkline: an LLM server and library that computes each token's state once."""
