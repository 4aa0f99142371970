import pytest

from tests.fleet.rig import Fleet
from tests.server.actor import save_actor


@pytest.fixture(scope="package")
def actor(tmp_path_factory):
    return save_actor(tmp_path_factory.mktemp("actor"))


@pytest.fixture(scope="package")
def fleet(actor):
    with Fleet(actor) as fleet:
        yield fleet
