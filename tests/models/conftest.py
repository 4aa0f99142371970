from functools import cache

import pytest

from tests.tiny import Oracle, save_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives a family's folder and oracle, made once."""

    @cache
    def made(family):
        folder = save_tiny(family, tmp_path_factory.mktemp(family))
        return folder, Oracle(folder)

    return made
