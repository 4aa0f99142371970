"""Tiny random models, and transformers' answers for them."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

VOCAB_SIZE = 320


def save_tiny_llama(folder, *, seed=0, max_shard_size="1GB", **overrides):
    """Writes config and weights, with no tokenizer. Weights are large enough that context matters."""
    options = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 96,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 8192,
        "initializer_range": 0.12,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    torch.manual_seed(seed)
    model = LlamaForCausalLM(LlamaConfig(**options | overrides))
    for name, weight in model.named_parameters():
        if "norm" in name or name.endswith("bias"):
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


class Oracle:
    """transformers' own forward pass, with no cache."""

    def __init__(self, folder, dtype=torch.float32):
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)

    @torch.inference_mode()
    def logprobs(self, tokens):
        """[len(tokens), vocabulary]: row i scores what follows tokens[: i + 1]."""
        return self.model(torch.tensor([list(tokens)])).logits[0].float().log_softmax(dim=1)

    def scores(self, prompt, output):
        """The log-probability of each output token."""
        rows = self.logprobs([*prompt, *output])[len(prompt) - 1 : -1]
        return rows[range(len(output)), list(output)].tolist()
