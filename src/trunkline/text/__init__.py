"""Text to tokens and back: tokenizing, chat templates, stop strings, tool calls and grammars."""
