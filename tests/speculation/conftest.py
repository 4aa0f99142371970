import pytest

from tests.speculation.heads import PlainHead
from tests.tiny import Oracle, save_tiny

# Replies are biased to these, so that a random head that knows only them is often right.
FEW_TOKENS = [7, 50, 211]


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("model"), num_hidden_layers=6)


@pytest.fixture(scope="session")
def oracle(folder):
    return Oracle(folder)


@pytest.fixture(scope="session")
def plain_head(oracle):
    return PlainHead(oracle.model, vocabulary=FEW_TOKENS)


@pytest.fixture(scope="session")
def drafters(folder, plain_head, tmp_path_factory):
    """Settings for each. The model is its own draft model, which only bias and sampling make wrong."""
    head = {"speculate": "eagle3", "draft_model": str(plain_head.save(tmp_path_factory.mktemp("head")))}
    return {
        "lookup": {"speculate": "lookup", "draft_steps": 4},
        "draft": {"speculate": "draft", "draft_model": str(folder), "draft_steps": 3},
        "chain": head | {"draft_steps": 3},
        "tree": head | {"draft_steps": 3, "draft_topk": 2, "draft_tokens": 8},
    }
