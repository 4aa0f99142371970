"""Translates llama.cpp's GBNF grammars for llguidance.

llguidance has a converter too, but it changes what many grammars allow. It misreads `.` and some escapes, and
it makes lexemes that its own lexer cannot tell apart: see `lexemes.py`.
"""
