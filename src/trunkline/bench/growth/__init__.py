"""How the bookkeeping grows, with no model: `python -m trunkline.bench.growth`."""
