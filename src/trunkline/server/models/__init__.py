"""The models of one server: which one a request means, and which are in memory."""
