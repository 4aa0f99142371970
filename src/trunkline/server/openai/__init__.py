"""OpenAI's chat and completions protocols."""
