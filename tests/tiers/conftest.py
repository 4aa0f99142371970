import pytest

from tests.tiers.disk_rig import Rig
from trunkline.tiers import disk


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
