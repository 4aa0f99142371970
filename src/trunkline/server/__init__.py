"""The HTTP server: one module of routes for each protocol."""
