"""Model families as wiring over the kernel interface, and weight loading."""
