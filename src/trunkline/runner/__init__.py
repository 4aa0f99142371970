"""Turns a planned step into tensors, runs the model and samples."""
