"""The two tiny models, and the judge of their answers."""

import threading

import torch

from tests.engine.rig import Rig, poison_token
from tests.gguf_files import TinyGguf
from tests.speculation.heads import PlainHead
from tests.speculation.own_heads import FAMILIES_WITH_HEADS, save_with_head
from tests.text.vocabulary import save_byte_tokenizer
from tests.tiny import VOCAB_SIZE, Oracle, save_tiny

FEW_LETTERS = "abc"  # all that a head knows or favours, so that its random drafts are often right
POISON = VOCAB_SIZE - 1  # no text has this token, whose embedding is NaN
_DTYPES = {"dense": "bfloat16", "hybrid": "float32"}  # the default's integers, and the other arithmetic
_TOLERANCES = {"bfloat16": 1.0, "float32": 1e-3}  # from transformers, in a log-probability
_DISK_BYTES = {"dense": "8MiB", "hybrid": "4MiB"}  # a few thousand tokens, so that the store has more


def _save_dense(folder, seed, family):
    """A GGUF file of mixed types. Its judge has the dequantized weights."""
    # In bfloat16 a router's choice may flip, and the judge allows for no such leap.
    no_experts = {"first_k_dense_replace": 3} if family == "deepseek_v3" else {}
    file = TinyGguf(family, ("Q8_0", "Q4_0", "Q5_1"), seed=seed, num_hidden_layers=3, **no_experts)
    embeddings, _ = file.tensors["token_embd.weight"]
    embeddings[POISON, :2] = 0xFF  # the first block's scale
    # A file needs a merge. No text has these bytes, so each letter stays a token.
    tokens = file.metadata["tokenizer.ggml.tokens"]
    tokens[tokens.index("hi")] = "ÿÿ"
    path = file.save(folder / "model.gguf", {"tokenizer.ggml.merges": ["ÿ ÿ"]})
    return path, file.oracle, save_byte_tokenizer(folder)


def _save_hybrid(folder, seed, family):
    folder.mkdir()
    tokenizer = save_byte_tokenizer(folder)
    if family in FAMILIES_WITH_HEADS:
        oracle = save_with_head(family, folder, seed, list(map(tokenizer.token_to_id, FEW_LETTERS))).oracle
    else:
        oracle = Oracle(save_tiny(family, folder, seed=seed))
    return poison_token(folder, POISON), oracle, tokenizer


_SAVERS = {"dense": _save_dense, "hybrid": _save_hybrid}
# Seeds take these in turn: a family and a drafter for the dense model, and the same for the hybrid one.
_CASTS = [
    [("llama", "eagle3"), ("qwen3_5_moe", "mtp")],
    [("deepseek_v3", "lookup"), ("gemma4_small", "eagle3")],
    [("deepseek_v3", "eagle3"), ("nemotron_h", "lookup")],
    [("llama", "lookup"), ("gpt_oss", "eagle3")],
    [("llama", "lookup"), ("granite4", "eagle3")],
]


class Model:
    def __init__(self, name, folder, seed, family, drafter):
        self.name = name
        self.path, self._oracle, self._tokenizer = _SAVERS[name](folder / name, seed, family)
        kv_dtype = "int8" if name == "dense" and seed % 2 else "auto"
        self._alone = Rig(self.path, threads=1, dtype=_DTYPES[name], kv_cache_dtype=kv_dtype)
        self._tolerance = _TOLERANCES[_DTYPES[name]]
        self.worst_error = 0.0
        self._judging = threading.Lock()
        self.flags = ["--disk-cache-size", _DISK_BYTES[name], "--speculate", drafter, "--draft-steps", 3]
        self.flags += ["--dtype", _DTYPES[name], "--kv-cache-dtype", kv_dtype]
        if drafter == "eagle3":
            head = PlainHead(self._oracle.model, aux_layers=(0, 1, 2), vocabulary=self.encode(FEW_LETTERS))
            self.flags += ["--draft-model", head.save(folder / "head"), "--draft-topk=2", "--draft-tokens=6"]

    def encode(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def render(self, messages):
        """What the chat template must give."""
        turns = "".join(f"<|turn|>{message['role']}\n{message['content']}</s>\n" for message in messages)
        return self.encode(f"<s>{turns}<|turn|>assistant\n")

    def judge(self, ask, choice):
        """Compares every score given with transformers', and to the bit with that of one uncached prefill.

        A choice without scores is greedy.
        """
        tokens = ask.prompt + choice.tokens
        with self._judging:
            rows = self._oracle.logprobs(tokens[:-1])
            truth = rows[range(len(rows)), tokens[1:]]
            if choice.scores:
                errors = (truth[-len(choice.scores) :] - torch.tensor(choice.scores)).abs()
            else:
                errors = (rows[:, self.encode(ask.letters)].amax(dim=1) - truth)[-len(choice.tokens) :]
            self.worst_error = max(self.worst_error, error := errors.max().item())
            if choice.scores:
                found, cold = choice.scores, self._prefilled_scores(tokens)[-len(choice.scores) :]
            else:
                found, cold = choice.tokens, self._greedy_tokens(ask, len(choice.tokens))
        position = len(tokens) - len(errors) + errors.argmax().item()
        assert error < self._tolerance, (
            f"a wrong answer: token {position} is {error:.3g} off in log-probability"
        )
        changed = sum(ours != theirs for ours, theirs in zip(found, cold, strict=True))
        assert not changed, f"{changed} of {len(cold)} scores or greedy tokens are not a cold run's"

    def _greedy_tokens(self, ask, count):
        bias = dict.fromkeys(self.encode(ask.letters), 100.0)
        return self._alone.ask(ask.prompt, count, logit_bias=bias, logprobs=None, use_cache=False).output

    def _prefilled_scores(self, tokens):
        reply = self._alone.ask(tokens, 0, prompt_logprobs=0, use_cache=False)
        scores, reply.prompt_scores = reply.prompt_scores, None  # the rig keeps every reply
        return [score.logprob for score in scores]


def make_models(folder, seed):
    cast = _CASTS[seed % len(_CASTS)]
    return [Model(name, folder, seed, *roles) for name, roles in zip(_SAVERS, cast, strict=True)]
