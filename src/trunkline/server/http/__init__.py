"""HTTP plumbing that no protocol owns: connections, bodies, keys and draining."""
