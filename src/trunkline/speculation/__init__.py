"""Speculative decoding: drafting tokens, and verifying them in one step."""
