"""Pins by name, a library on disk, retrieval and long chats, each through a real server."""
