"""The cache's default size, for a model that shares its machine with the server's others."""

import pytest

from tests.tiny import save_tiny_llama
from trunkline.errors import NoRoomError
from trunkline.records import MemoryShare
from trunkline.runner import runner as runner_module
from trunkline.runner.loading import allocate_cache, open_runner
from trunkline.settings import Settings
from trunkline.sources.opening import open_source

BYTES_PER_TOKEN = 2 * 2 * 2 * 32 * 4  # layers, keys and values, heads, their size, float32


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(save_tiny_llama(tmp_path_factory.mktemp("model")))


@pytest.mark.parametrize(
    ("free", "models", "promised", "is_crowded", "wanted", "tokens"),
    [
        (40_000, 1, 0, False, 0, 20_000),
        (40_000, 2, 0, False, 0, 20_000),
        (40_000, 4, 0, False, 0, 10_000),
        (40_000, 10, 0, False, 0, 8192),
        (40_000, 2, 10_000, True, 0, 15_000),
        (40_000, 2, 30_000, True, 0, 8192),
        (40_000, 2, 35_000, True, 0, None),
        (5000, 2, 0, False, 0, 2500),
        (40_000, 2, 10_000, True, 25_000, 25_000),
        (40_000, 2, 20_000, True, 25_000, None),
        (20_000, 2, 0, False, 25_000, 20_000),
    ],
)
def test_it_takes_its_share_of_what_is_left_or_asks_for_room(
    folder, monkeypatch, free, models, promised, is_crowded, wanted, tokens
):
    monkeypatch.setattr(runner_module, "available_memory_bytes", lambda: free * BYTES_PER_TOKEN)
    settings = Settings(model=folder, device="cpu", dtype="float32", threads=1)
    runner = open_runner(settings, open_source(folder))
    runner.memory_share = MemoryShare(models, is_crowded, promised * BYTES_PER_TOKEN, wanted)
    if tokens is None:
        with pytest.raises(NoRoomError, match="does not fit"):
            allocate_cache(settings, runner)
    else:
        allocate_cache(settings, runner)
        assert runner.pools[0].shape[1] == tokens
