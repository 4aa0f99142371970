"""A process that never becomes ready. The routes' tests have those that do."""

import pytest

from trunkline.errors import EngineError, StartupError
from trunkline.retrieval.client import RetrievalClient
from trunkline.retrieval.messages import Task
from trunkline.retrieval.slicing import Job
from trunkline.settings import Settings


def test_closing_ends_a_process_that_is_still_loading(tmp_path):
    client = RetrievalClient(Settings(model=str(tmp_path)), "embedding")
    client.close()
    client.close()
    assert client.process.returncode == -9
    with pytest.raises(StartupError, match="killed by signal 9 while starting"):
        client.wait_until_ready()
    with pytest.raises(EngineError, match="was unloaded"):
        client.submit(Job("", Task(), ["a"]))
