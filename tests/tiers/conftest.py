import pytest

from tests.tiers.disk_rig import Rig
from tests.tiers.shared_rig import Replica, Store
from tests.tiny import Oracle, save_tiny_llama
from trunkline.tiers.disk import tier as disk
from trunkline.tiers.shared import tier as shared


@pytest.fixture
def make_rig(tmp_path, monkeypatch):
    """Rigs that are closed after the test, and that do not pace their saves."""
    monkeypatch.setattr(disk, "DUTY_CYCLE", 1.0)
    rigs = []

    def make(folder=tmp_path / "cache", **options):
        rigs.append(Rig(folder, **options))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.rows.may_read.set()
        rig.tier.close()


@pytest.fixture
def rig(make_rig):
    return make_rig()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("llama"), max_position_embeddings=8192)


@pytest.fixture(scope="session")
def oracle(llama):
    return Oracle(llama)


@pytest.fixture
def patience(monkeypatch):
    """A busy machine must not turn shared hits into misses."""
    monkeypatch.setattr(shared, "PATIENCE_SECONDS", 10)


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path)
    yield store
    store.kill()


@pytest.fixture
def replica(llama, store):
    """Makes engines on one store, which are closed after the test."""
    replicas = []

    def make(folder=llama, **options):
        replicas.append(Replica(folder, store, **options))
        return replicas[-1]

    yield make
    for made in replicas:
        made.engine.close()
