"""The two tiny models, and the judge of their answers."""

import threading

import torch

from tests.engine.rig import poison_token
from tests.speculation.heads import PlainHead
from tests.text.vocabulary import save_byte_tokenizer
from tests.tiny import VOCAB_SIZE, Oracle, save_tiny

FEW_LETTERS = "abc"  # all that the EAGLE head knows, so that its random drafts are often right
POISON = VOCAB_SIZE - 1  # no text has this token, whose embedding is NaN
TOLERANCE = 1e-3
_FAMILIES = {"dense": "llama", "hybrid": "qwen3_5"}
_DISK_BYTES = {"dense": "16MiB", "hybrid": "4MiB"}  # about 7,000 tokens, so that the store has more


class Model:
    def __init__(self, name, folder, seed, drafter):
        self.name = name
        self.folder = save_tiny(_FAMILIES[name], folder / name, seed=seed, num_hidden_layers=3)
        self.worst_error = 0.0
        self._tokenizer = save_byte_tokenizer(self.folder)
        self._oracle = Oracle(self.folder)
        poison_token(self.folder, POISON)
        self._judging = threading.Lock()
        self.flags = ["--disk-cache-size", _DISK_BYTES[name], "--speculate", drafter, "--draft-steps", 3]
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
        """Compares every score given with transformers'. A choice without scores is greedy."""
        tokens = ask.prompt + choice.tokens
        with self._judging:
            rows = self._oracle.logprobs(tokens[:-1])
            truth = rows[range(len(rows)), tokens[1:]]
            if choice.scores:
                errors = (truth[-len(choice.scores) :] - torch.tensor(choice.scores)).abs()
            else:
                errors = (rows[:, self.encode(ask.letters)].amax(dim=1) - truth)[-len(choice.tokens) :]
            self.worst_error = max(self.worst_error, error := errors.max().item())
        position = len(tokens) - len(errors) + errors.argmax().item()
        assert error < TOLERANCE, f"a wrong answer: token {position} is {error:.3g} off in log-probability"


def make_models(folder, seed):
    """Odd and even seeds swap the drafters."""
    drafters = ("lookup", "eagle3") if seed % 2 else ("eagle3", "lookup")
    return [Model(name, folder, seed, drafter) for name, drafter in zip(_FAMILIES, drafters, strict=True)]
