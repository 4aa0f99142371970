"""Benchmarks for developers, run from a checkout. `trunkline bench` has those for users."""
