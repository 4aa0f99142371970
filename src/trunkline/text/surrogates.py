"""Replaces lone surrogates with U+FFFD. A client that cuts a tool's output can leave half of an emoji."""

import re

_BLOCK = 2**17  # a call of a built-in holds the GIL, so long texts are handled in blocks
_ESCAPE_BYTES = len(rb"\ufffd")
_HIGH, _LOW = rb"[89abAB][0-9a-fA-F]{2}", rb"[c-fC-F][0-9a-fA-F]{2}"
_LONE_ESCAPE = re.compile(rb"\\u[dD](?:%b(?!\\u[dD]%b)|(?<!\\u[dD]%b\\u[dD])%b)" % (_HIGH, _LOW, _HIGH, _LOW))


def has_surrogates(text: str) -> bool:
    try:
        for start in range(0, 0 if text.isascii() else len(text), _BLOCK):
            text[start : start + _BLOCK].encode()
    except UnicodeEncodeError:
        return True
    return False


def mend(text: str) -> str:
    """Replaces lone surrogates. Two halves that belong together become their character, as in JSON."""
    if not has_surrogates(text):
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def mend_escapes(text: bytearray, block_bytes: int = _BLOCK) -> bool:
    """Replaces lone surrogates' escapes in JSON, in place. Returns whether there were any."""
    # An escape can be decided only once the window holds the one before it and the one after it.
    behind, ahead = _ESCAPE_BYTES, 2 * _ESCAPE_BYTES
    window, end, mended = b" " * (behind + ahead), 0, False
    while end < len(text):
        block = text[end : end + block_bytes].replace(b"\\\\", b"__")
        if block.endswith(b"\\") and len(block) > 1:  # it goes with the byte that it escapes
            del block[-1]
        window_start, end = end - behind - ahead, end + len(block)
        window = window[-behind - ahead :] + block
        undecided = len(window) if end == len(text) else len(window) - ahead
        for found in _LONE_ESCAPE.finditer(window):
            if behind <= found.start() < undecided:
                text[window_start + found.start() : window_start + found.end()] = rb"\ufffd"
                mended = True
    return mended
