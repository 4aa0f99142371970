"""Trains EAGLE-3 heads on a model's own text."""
