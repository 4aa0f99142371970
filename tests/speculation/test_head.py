"""The head against its arithmetic in plain torch."""

import pytest
import torch

from tests.engine.rig import Rig, random_tokens
from tests.speculation.heads import PlainHead
from tests.tiny import VOCAB_SIZE, save_tiny
from trunkline.errors import StartupError
from trunkline.speculation.eagle import Eagle
from trunkline.speculation.head import Head

REDUCED = list(range(3, VOCAB_SIZE, 5))


@pytest.mark.parametrize("topk", [1, 3])
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("specforge", {"vocabulary": REDUCED}),
        ("specforge", {"taps": [1, 4, 5]}),
        ("speculators", {"vocabulary": REDUCED, "norm_before_residual": True, "own_embedding": True}),
        ("speculators", {"taps": [0, 3, 2]}),
    ],
)
def test_logits_at_every_depth_of_every_draft(folder, oracle, tmp_path, monkeypatch, layout, options, topk):
    plain = PlainHead(oracle.model, **options)
    logits, wanted = [], []
    step, grow = Head.step, Eagle.grow

    def recording_step(self, *arguments):
        states, found = step(self, *arguments)
        logits.extend(found)
        return states, found

    def recording_grow(self, drafts):
        (draft,) = drafts
        parents = draft.frontier[:]
        grow(self, drafts)
        for parent in parents:
            wanted.append(plain.logits(list(draft.span.context), [guess.token for guess in parent.lineage()]))
            best = wanted[-1].topk(topk).indices.tolist()
            assert [guess.token for guess in parent.children] == [
                (plain.vocabulary or range(VOCAB_SIZE))[i] for i in best
            ]

    head = str(plain.save(tmp_path, layout))
    rig = Rig(folder, speculate="eagle3", draft_model=head, draft_steps=3, draft_topk=topk)
    monkeypatch.setattr(Head, "step", recording_step)
    monkeypatch.setattr(Eagle, "grow", recording_grow)
    rig.ask(random_tokens(70, 0), 6).assert_matches(oracle)
    assert len(logits) >= 6
    torch.testing.assert_close(torch.stack(logits), torch.stack(wanted), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_hidden_size": 4096}, "hidden size 4096 and vocabulary 320.*hidden size 96, vocabulary 320"),
        ({"vocab_size": 500}, "vocabulary 500.*vocabulary 320"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 15, 28]}}, r"\[2, 16, 29\].*6 layers"),
        ({"num_hidden_layers": 2}, "num_hidden_layers 2"),
        ({"norm_before_fc": True}, "norm_before_fc"),
        ({"draft_vocab_size": 9}, "d2t"),
        ({"draft_vocab_size": "few"}, "unusable"),
        ({"num_key_value_heads": 5}, "unusable"),
        ({"hidden_size": None}, "unusable"),
        ({"architectures": ["LlamaForCausalLM"]}, "--speculate draft"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(folder, plain_head, tmp_path, changes, message):
    with pytest.raises(StartupError, match=message):
        Rig(folder, speculate="eagle3", draft_model=str(plain_head.save(tmp_path, **changes)))


def test_a_draft_model_with_another_vocabulary_is_refused(folder, tmp_path):
    save_tiny("llama", tmp_path, vocab_size=400, num_hidden_layers=1)
    with pytest.raises(StartupError, match=r"400 tokens.* has 320"):
        Rig(folder, speculate="draft", draft_model=str(tmp_path))


def test_a_head_is_not_taken_for_a_draft_model(folder, drafters):
    with pytest.raises(StartupError, match="use --speculate eagle3"):
        Rig(folder, **drafters["chain"] | {"speculate": "draft"})
