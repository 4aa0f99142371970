"""The HTTP server. `app.py` lists the routes, and each protocol has a folder or module of its own."""
