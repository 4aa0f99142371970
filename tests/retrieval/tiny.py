"""Tiny random embedding and rerank models. Each letter is a token, and a text has two special ones."""

import json
import random
import string

import torch
from transformers import BertConfig, BertForSequenceClassification, BertModel, BertTokenizer

MAX_TOKENS = 48
DIMENSIONS = 32
PROMPTS = {"query": "q ", "passage": "p p "}
_PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
_SHAPE = {
    "hidden_size": DIMENSIONS,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def letters(count, seed=0):
    return " ".join(random.Random(seed).choices(string.ascii_lowercase, k=count))


def save_bert(folder, kind=BertModel, **options):
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=len(_PIECES), max_position_embeddings=64, initializer_range=0.3, **_SHAPE, **options
    )
    kind(config).save_pretrained(folder)
    vocabulary = {piece: token for token, piece in enumerate(_PIECES)}
    BertTokenizer(vocab=vocabulary, model_max_length=MAX_TOKENS).save_pretrained(folder)
    return folder


def save_reranker(folder, labels=1):
    return save_bert(folder, BertForSequenceClassification, num_labels=labels)


def save_embedder(folder):
    return add_modules(save_bert(folder), DIMENSIONS, "mean_tokens")


def add_modules(folder, dimensions, pooling):
    """In the layout that published models have."""
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
        for index, (name, path) in enumerate(paths.items())
    ]
    modes = {"pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True}
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": dimensions, **modes})
    write_json(folder / "config_sentence_transformers.json", {"prompts": PROMPTS})
    return folder


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
