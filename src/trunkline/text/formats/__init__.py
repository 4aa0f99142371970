"""How models write reasoning and tool calls: descriptions that the parser and the grammars both read."""
