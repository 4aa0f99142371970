"""Moves KV between the device, host memory, the disk and a shared store."""
