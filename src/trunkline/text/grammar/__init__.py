"""Writes the llguidance grammars that hold a reply to a schema or to its tools."""
