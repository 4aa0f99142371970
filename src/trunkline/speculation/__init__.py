"""Guessing tokens ahead, and verifying the guesses in one step."""
