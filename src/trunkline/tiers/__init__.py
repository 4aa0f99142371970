"""Moves rows between the device, host memory and disk."""
