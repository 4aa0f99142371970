"""The tree of token state: slots, pins and eviction. No tensors and no I/O."""
