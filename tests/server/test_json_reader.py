import json
import random

import pydantic_core
import pytest

from trunkline.errors import RequestError
from trunkline.server.http import json_reader
from trunkline.server.http.body import _parse_and_handle
from trunkline.server.http.json_reader import JsonDocument

PIECE = 32
TEXTS = ["", "a", "é", "😀", "\\", '"', ",", ":", "[", "}", "\n", " ", "\\\\u"]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(json_reader, "PIECE_BYTES", PIECE)
    monkeypatch.setattr(json_reader, "WHOLE_BYTES", PIECE)


def draw(rng, depth=0):
    def space():
        return rng.choice(["", "", "", " ", "\r\n\t" * 15])

    def string(length):
        return json.dumps("".join(rng.choices(TEXTS, k=length)), ensure_ascii=rng.random() < 0.5)

    kind, count = rng.randrange(4 if depth < 3 else 2), rng.randrange(6)
    if kind == 0:
        return space() + rng.choice(["0", "-1.5e3", "true", "null", "300"]) + space()
    if kind == 1:
        return space() + string(rng.choice([2, 40])) + space()
    if kind == 2:
        return f"[{space()}{','.join(draw(rng, depth + 1) for _ in range(count))}]"
    members = (f"{string(rng.choice([0, 1, 30]))}{space()}:{draw(rng, depth + 1)}" for _ in range(count))
    return f"{{{space()}{','.join(members)}}}"  # some keys repeat


def outcome(parse, text):
    try:
        return json.dumps(parse(text))  # with its keys in their order
    except ValueError:
        return None


def test_pieces_give_what_one_parse_gives_of_valid_and_damaged_documents():
    rng, refused = random.Random(0), 0
    for _ in range(300):
        text = bytearray(draw(rng).encode())
        assert outcome(lambda it: _parse_and_handle(it, lambda body: body), text) == json.dumps(
            json.loads(text)
        )
        for _ in range(3):
            at = rng.randrange(len(text))
            damaged = (
                text[:at]
                + rng.choice([b"", *(bytes([sign]) for sign in b',:"\\[]{}1')])
                + text[at + rng.randrange(2) :]
            )
            expected = outcome(pydantic_core.from_json, damaged)
            assert outcome(lambda it: _parse_and_handle(it, lambda body: body), damaged) == expected, damaged
            refused += expected is None
    assert refused > 300


def test_the_parser_is_never_given_more_than_a_piece(monkeypatch):
    sizes, parse = [], pydantic_core.from_json
    monkeypatch.setattr(pydantic_core, "from_json", lambda text: sizes.append(len(text)) or parse(text))
    body = {"ids": [[300] * 99] * 3, "keys": dict.fromkeys(map(str, range(99))), "é" * 99: "😀\n" * 99}
    assert _parse_and_handle(bytearray(json.dumps(body).encode()), lambda parsed: parsed) == body
    assert max(sizes) <= PIECE + 2


@pytest.mark.parametrize("refused", [False, True])
def test_what_a_request_does_not_keep_is_freed_before_it_leaves_the_thread(refused):
    freed = []

    class Number:
        def __del__(self):
            freed.append(bool(JsonDocument.large))

    def translate(body):
        body["dropped"][-1] = Number()
        if refused:
            raise RequestError("no")
        return body["kept"]

    text = bytearray(json.dumps({"kept": [1] * 99, "dropped": [2] * 99}).encode())
    if refused:
        with pytest.raises(RequestError):
            _parse_and_handle(text, translate)
    else:
        assert _parse_and_handle(text, translate) == [1] * 99
    assert freed == [True]
