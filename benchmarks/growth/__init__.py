"""How the bookkeeping grows, with no model: `python -m benchmarks.growth`."""
