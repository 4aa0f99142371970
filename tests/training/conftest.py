import pytest

from tests.text.vocabulary import save_byte_tokenizer
from tests.tiny import save_tiny


@pytest.fixture(scope="session")
def make_model(tmp_path_factory):
    def make(family="llama", **overrides):
        folder = save_tiny(family, tmp_path_factory.mktemp(family), **overrides)
        save_byte_tokenizer(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def model(make_model):
    """Its weights are small enough for a head to learn something of it in seconds."""
    return make_model(max_position_embeddings=128, initializer_range=0.03, num_hidden_layers=6)
