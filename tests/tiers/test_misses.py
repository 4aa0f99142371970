"""Storage explains a miss as memory would have, had it not forgotten."""

from array import array

import pytest

from tests.engine.rig import Rig, random_tokens
from tests.tiny import save_tiny
from trunkline.messages import Explain, Explained, Prefilled, Submit
from trunkline.records import Sampling

DOCUMENT = random_tokens(400, 0)
PLACES = [30, 128, 250, 395]
pytestmark = pytest.mark.usefixtures("patience")


def misses(rig, at):
    """Of an edit at `at`: as foreseen, and as it then happens."""
    submit = Submit(1000 + at, array("i", [*DOCUMENT[:at], 1, *DOCUMENT[at + 1 :]]), Sampling(1))
    events = []
    for command in (Explain(submit), submit):
        rig.engine.handle(command)
        events += rig.engine.run_until_idle().events
    return [event.miss for event in events if isinstance(event, Explained | Prefilled)]


@pytest.mark.parametrize("family", ["llama", "lfm2"])
@pytest.mark.parametrize("tier", ["disk", "shared"])
def test_an_edit_is_explained_by_a_later_run_or_another_replica(request, tmp_path, family, tier):
    folder = save_tiny(family, tmp_path / "model")
    options = {"disk_cache": tmp_path / "cache"}
    if tier == "shared":
        options = {"shared_cache": request.getfixturevalue("store").url}
    first, unbroken = Rig(folder, threads=1, **options), Rig(folder, threads=1)
    for rig in (first, unbroken):
        rig.ask(DOCUMENT, 1)
    first.engine.close()
    later = Rig(folder, threads=1, **options)
    for at in PLACES:
        found = misses(later, at)
        assert found == misses(unbroken, at)
        assert [(miss.known_tokens, list(miss.instead)) for miss in found] == [
            (at, DOCUMENT[at : at + 48])
        ] * 2
        assert family != "llama" or {(miss.reason, miss.at_token) for miss in found} == {("diverged", at)}
    later.engine.close()
