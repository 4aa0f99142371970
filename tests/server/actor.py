"""A real model that knows one speech by heart: it reasons, says a line, and makes two calls."""

from itertools import pairwise

import torch
from safetensors.torch import load_file, save_file

from tests.text.families import THINKING
from tests.text.vocabulary import EOS, save_byte_tokenizer
from tests.tiny import save_tiny_llama

REASONING, LINE = "I should look.", "One moment."
ARGUMENTS = '{"city": "Oslo"}', '{"text": "é"}'
_SPECIAL = ["<think>", "</think>"]
# Each piece is one token, and each token decides the next. Any other is followed by the first.
_SPEECH = [
    *("<think>", "\nI should", " look.\n", "</think>", "\n\n", "One mom", "ent.\n", "<tool_call>"),
    *('\n{"name": "get-weather", "arguments": {"ci', 'ty": "Oslo"}}\n</tool_call>\n<tool_c'),
    *('all>\n{"name": "note", "arguments": {"te', 'xt": "é"}}\n</tool_call>'),
]


def save_actor(folder):
    save_tiny_llama(folder, max_position_embeddings=16384)
    tokenizer = save_byte_tokenizer(folder, template=THINKING)
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.add_tokens([piece for piece in _SPEECH if piece not in _SPECIAL])
    tokenizer.save(str(folder / "tokenizer.json"))
    speech = [*map(tokenizer.token_to_id, _SPEECH), EOS]
    weights = {
        name: torch.zeros_like(weight) for name, weight in load_file(folder / "model.safetensors").items()
    }
    weights["model.norm.weight"] += 1
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    embedding[:, 0] = head[speech[0], 0] = 4
    for dimension, (token, following) in enumerate(pairwise(speech), start=1):
        embedding[token, 0] = 0
        embedding[token, dimension] = head[following, dimension] = 4
    save_file(weights, folder / "model.safetensors")
    return folder
