"""Eviction policies, which rank what the cache should give up first."""
