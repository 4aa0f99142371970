"""Small vocabularies as GGUF metadata, and slow tokenizers that follow the algorithms' definitions."""

import re
from pathlib import Path

from transformers.convert_slow_tokenizer import bytes_to_unicode

from trunkline.sources.gguf.vocabulary import tokenizer_json
from trunkline.text.tokenizer import FileTokenizer

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
PATH = Path("model.gguf")
ADDED = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL, "<|user|>": CONTROL, "<table>": USER_DEFINED}
BOS, EOS, USER, TABLE = 1, 2, 3, 4
BYTE_CHARS = bytes_to_unicode()
FALLBACK = {f"<0x{byte:02X}>": BYTE for byte in range(256)}


def metadata_of(model, types, **values):
    values = {"bos_token_id": BOS, "eos_token_id": EOS, **values}
    values = {"model": model, "tokens": list(types), "token_type": list(types.values()), **values}
    return {f"tokenizer.ggml.{name}": value for name, value in values.items() if value is not None}


def byte_level(merges=("h i", "Ġ hi"), extra=(), **values):
    pieces = [*BYTE_CHARS.values(), *(merge.replace(" ", "") for merge in merges)]
    types = ADDED | dict.fromkeys(pieces, NORMAL) | dict(extra)
    return metadata_of("gpt2", types, **{"pre": "qwen2", "merges": list(merges), **values})


def sentencepiece(scores=None, extra=(), **values):
    scores = scores or {"hi": -1, "▁hi": -2, "▁": -3, "h": -4, "i": -5}
    types = ADDED | FALLBACK | dict.fromkeys(scores, NORMAL) | dict(extra)
    return metadata_of("llama", types, **values) | {
        "tokenizer.ggml.scores": [float(scores.get(piece, 0)) for piece in types]
    }


def gemma4(**values):
    types = ADDED | FALLBACK | dict.fromkeys(["▁", "h", "i", "\n", "hi", "▁hi", "\n\n"], NORMAL)
    return metadata_of("gemma4", types, merges=["\n \n", "h i", "▁ hi"], **values)


def rebuild(metadata):
    return FileTokenizer(tokenizer_json(metadata, PATH), None)


def pieces_of(metadata, text, *, add_special_tokens=False):
    tokens = rebuild(metadata).encode(text, add_special_tokens=add_special_tokens)
    return [metadata["tokenizer.ggml.tokens"][token] for token in tokens]


def merge_by_score(text, scores):
    """SentencePiece: the best pair first, the leftmost of equals, and bytes for unknown characters."""
    pieces = []
    for part in filter(None, re.split("(" + "|".join(map(re.escape, ADDED)) + ")", text)):
        if part in ADDED:
            pieces.append(part)
            continue
        symbols = list("▁" + part.replace(" ", "▁"))
        while starts := [at for at in range(len(symbols) - 1) if symbols[at] + symbols[at + 1] in scores]:
            best = max(starts, key=lambda at: scores[symbols[at] + symbols[at + 1]])
            symbols[best : best + 2] = [symbols[best] + symbols[best + 1]]
        for symbol in symbols:
            pieces += [symbol] if symbol in scores else [f"<0x{byte:02X}>" for byte in symbol.encode()]
    return pieces
