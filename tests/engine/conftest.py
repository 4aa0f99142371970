import pytest

from tests.tiny import Oracle, save_tiny_llama


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def oracle(folder):
    return Oracle(folder)
