"""Reads reasoning, text and tool calls out of a reply as it arrives."""
