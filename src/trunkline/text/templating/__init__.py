"""The parts behind `ChatTemplate`: running a Jinja template, and adapting a chat to what it accepts."""
