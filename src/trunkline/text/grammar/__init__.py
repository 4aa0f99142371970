"""Writes the llguidance grammars that constrain a reply to a JSON schema or to calls of its tools."""
