import json
import random

from trunkline.text.surrogates import mend, mend_escapes

PIECES = ["\ud83d", "\ude00", "\udbff", "\ud7ff", "\\", "ud83d", "ude00", "a", '"']


def test_escapes_are_mended_as_text_is_wherever_the_blocks_end():
    rng = random.Random(0)
    for _ in range(2000):
        written = json.dumps("".join(rng.choices(PIECES, k=rng.randrange(12))))
        parsed = json.loads(written)  # which joins the halves that belong together
        expected = "".join("\ufffd" if 0xD800 <= ord(each) < 0xE000 else each for each in parsed)
        text = bytearray(written, "ascii")
        assert mend_escapes(text, block_bytes=rng.randrange(2, 40)) == (expected != parsed)
        assert json.loads(text) == mend(parsed) == expected
