"""The fields of a chat request, and how they become the `Chat` that a template renders."""
