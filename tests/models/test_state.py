from itertools import pairwise

import pytest
import torch

from tests.models.rig import BACK_ENDS, ModelRig, Piece, assert_close, random_tokens
from tests.tiny import STATEFUL_FAMILIES, WINDOW
from trunkline.kernels.interface import NOWHERE, StateUpdate

TOKENS = random_tokens(90)


@pytest.fixture(params=STATEFUL_FAMILIES)
def family(request):
    return request.param


@pytest.fixture(params=BACK_ENDS)
def rig(request, tiny, family):
    return ModelRig(tiny(family)[0], request.param)


@pytest.fixture
def oracle(tiny, family):
    return tiny(family)[1]


def contents(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).nan_to_num()


def assert_branches(rig, oracle, position, slot):
    """The slot holds the state after TOKENS[:position]. Overwrites the pool's rows from there on."""
    branch = TOKENS[:position] + random_tokens(WINDOW + 2, seed=position)
    actual = rig.logprobs(Piece(branch, position, source=slot, target=NOWHERE))
    assert_close(actual, oracle.logprobs(branch)[position:])


def test_chained_updates_leave_a_snapshot_at_every_cut(rig, oracle):
    cuts = [0, 1, WINDOW - 1, WINDOW, WINDOW + 1, 40, 42, 77, 90]
    pieces = [Piece(TOKENS, start, end, slot, slot + 1) for slot, (start, end) in enumerate(pairwise(cuts))]
    assert_close(rig.logprobs(*pieces), oracle.logprobs(TOKENS))
    for piece in reversed(pieces):
        assert_branches(rig, oracle, piece.end, piece.target)


@pytest.mark.parametrize("end", [23, 60])
def test_a_chain_may_end_in_the_slot_that_it_started_from(rig, oracle, end):
    rig.forward(Piece(TOKENS, 0, 20))
    rig.forward(Piece(TOKENS, 20, 21, 0, 1), Piece(TOKENS, 21, 22, 1, 2), Piece(TOKENS, 22, end, 2, 0))
    for position, slot in (end, 0), (22, 2), (21, 1):
        assert_branches(rig, oracle, position, slot)


def test_two_sequences_continue_one_source_and_leave_it_intact(rig, oracle):
    other = TOKENS[:30] + random_tokens(9, seed=1)
    rig.forward(Piece(TOKENS, 0, 30), Piece(other, 0, 30, target=NOWHERE, lane=1))
    before = contents(rig.views(0))
    actual = rig.logprobs(Piece(TOKENS, 30, 31, 0, 1), Piece(other, 30, 32, 0, 2, lane=1))
    assert_close(actual, torch.cat([oracle.logprobs(TOKENS)[30:31], oracle.logprobs(other)[30:32]]))
    assert torch.equal(contents(rig.views(0)), before)
    assert_close(rig.logprobs(Piece(other, 32, source=2, target=2, lane=1)), oracle.logprobs(other)[32:])
    assert_branches(rig, oracle, 31, 1)


@pytest.mark.parametrize("position", [2, WINDOW, 37])
def test_copying_views_copies_the_state(rig, oracle, position):
    rig.forward(Piece(TOKENS, 0, position, target=3))
    for target, source in zip(rig.views(9), rig.views(3), strict=True):
        target.copy_(source)
    rig.forward(Piece(TOKENS, position, source=3, target=3))
    assert_branches(rig, oracle, position, 9)
    assert sum(view.nbytes for view in rig.views(9)) == rig.state.slot_bytes


@pytest.mark.parametrize("target", [0, 5])
@pytest.mark.parametrize("kept", [0, 1, 3, 6])
def test_rejected_drafts_leave_no_trace(rig, oracle, kept, target):
    rig.forward(Piece(TOKENS, 0, 14))
    before = contents(rig.views(0))
    drafted = TOKENS[: 14 + kept] + random_tokens(6 - kept, seed=1)
    assert_close(rig.logprobs(Piece(drafted, 14, target=NOWHERE)), oracle.logprobs(drafted)[14:])
    assert torch.equal(contents(rig.views(0)), before)
    rig.state.accept([StateUpdate(0, kept, 14, 0, target)])
    assert_branches(rig, oracle, 14 + kept, target)


def test_drafts_are_kept_from_among_other_rows(rig, oracle):
    prompt, other = random_tokens(25, seed=1), random_tokens(30, seed=2)
    rig.forward(Piece(TOKENS, 0, 30), Piece(other, 0, 20, target=2, lane=2))
    rig.forward(
        Piece(prompt, target=1, lane=1),
        Piece(other, 20, 24, 2, NOWHERE, lane=2),
        Piece(TOKENS, 30, 31),
        Piece(TOKENS, 31, 36, 0, NOWHERE),
    )
    rig.state.accept([StateUpdate(30, 2, 31, 0, 0), StateUpdate(25, 3, 20, 2, 2)])
    assert_branches(rig, oracle, 33, 0)
    assert_close(rig.logprobs(Piece(other, 23, source=2, target=2, lane=2)), oracle.logprobs(other)[23:])


def test_a_replay_rebuilds_the_state_and_leaves_the_pools_alone(rig, oracle):
    rig.forward(Piece(TOKENS, 0, 20, target=1), Piece(TOKENS, 20, 50, 1, 0))
    before = contents(rig.pools)
    assert_close(rig.logprobs(Piece(TOKENS, 20, 45, 1, 2, replay=True)), oracle.logprobs(TOKENS)[20:45])
    assert torch.equal(contents(rig.pools), before)
    assert_branches(rig, oracle, 45, 2)
