import pytest

from tests.llm.support import FLAGS
from tests.server.support import save_tiny_chat_model
from trunkline import LLM


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_tiny_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def shared_llm(model):
    with LLM(model, **FLAGS) as llm:
        yield llm


@pytest.fixture
def llm(shared_llm):
    shared_llm.flush()
    return shared_llm
