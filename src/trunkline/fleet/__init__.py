"""Several servers behind one port, which answers as a single server does."""
