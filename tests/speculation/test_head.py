"""The head against its arithmetic in plain torch."""

import os
from dataclasses import replace

import pytest
import torch

from tests.engine.rig import Rig, random_tokens
from tests.speculation.heads import PlainHead
from tests.speculation.recording import record_logits
from tests.tiny import VOCAB_SIZE, save_tiny
from trunkline.errors import StartupError
from trunkline.runner.loading import read_model_config
from trunkline.sources.folder import FolderSource
from trunkline.speculation.head import EagleHead
from trunkline.speculation.head_config import read_head_config
from trunkline.speculation.head_drafter import HeadDrafter

REDUCED = list(range(3, VOCAB_SIZE, 5))
AUTHORS = {"vocabulary": REDUCED, "theta": 10000.0, "dtype": torch.float16}
SPECULATORS = {"vocabulary": REDUCED, "norm_before_residual": True, "own_embedding": True}
# A layout, the head, and what else its config says.
HEADS = {
    "the authors'": ("authors", AUTHORS, {}),
    "the authors', renamed for SGLang": ("authors", AUTHORS, {"architectures": ["LlamaForCausalLMEagle3"]}),
    "the authors', with the model's count of layers": ("authors", AUTHORS, {"num_hidden_layers": 40}),
    "SpecForge": ("specforge", {"vocabulary": REDUCED}, {"sliding_window": 8, "use_sliding_window": False}),
    "SpecForge, layers named": ("specforge", {"aux_layers": [1, 4, 5]}, {}),
    "SpecForge, EAGLE 3.1": ("specforge", {"fc_norm": True, "norm_output": True}, {}),
    "a bias in fc": ("specforge", {"fc_bias": True}, {"bias": True}),
    "ModelOpt": ("modelopt", {"aux_layers": [2, 3, 5]}, {}),
    "ModelOpt, with the last layer's output": (
        "modelopt",
        {"aux_layers": [2, 4, 6], "norm_before_fc": True},
        {},
    ),
    "speculators": ("speculators", SPECULATORS, {}),
    "speculators, layers named": ("speculators", {"aux_layers": [0, 3, 2]}, {}),
    "speculators' defaults": (
        "speculators",
        SPECULATORS | {"norm_before_fc": True, "norm_output": True, "window": 72},  # which the reply outgrows
        {},
    ),
    "speculators, a window narrower than a draft": ("speculators", {"window": 2}, {}),
    "speculators, Qwen3's layer": (
        "speculators",
        {"head_norms": True, "turned": 8, "aux_layers": [1, 2, 3, 4]},
        {},
    ),
}


@pytest.mark.parametrize(
    ("case", "topk"), [*((case, 3) for case in HEADS), ("SpecForge", 1), ("speculators", 1)]
)
def test_logits_at_every_depth_of_every_draft(folder, oracle, tmp_path, monkeypatch, case, topk):
    layout, options, config = HEADS[case]
    plain = PlainHead(oracle.model, **options)
    wanted, grow = [], HeadDrafter.grow

    def recording_grow(self, drafts):
        (draft,) = drafts
        parents = draft.frontier[:]
        grow(self, drafts)
        for parent in parents:
            wanted.append(
                plain.logits(
                    list(draft.span.context), [draft_token.token for draft_token in parent.lineage()]
                )
            )
            best = wanted[-1].topk(topk).indices.tolist()
            assert [draft_token.token for draft_token in parent.children] == [
                (plain.vocabulary or range(VOCAB_SIZE))[i] for i in best
            ]

    head = str(plain.save(tmp_path, layout, **config))
    rig = Rig(folder, speculate="eagle3", draft_model=head, draft_steps=3, draft_topk=topk)
    logits = record_logits(monkeypatch, EagleHead)
    monkeypatch.setattr(HeadDrafter, "grow", recording_grow)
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
        ({"norm_before_fc": True}, "lack input_norm.weight"),
        ({"eagle_config": {"use_last_layernorm": False}}, "use_last_layernorm"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic' is not supported"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantized"),
        ({"draft_vocab_size": 9}, "d2t"),
        ({"draft_vocab_size": "few"}, "unusable"),
        ({"num_key_value_heads": 5}, "unusable"),
        ({"hidden_size": None}, "unusable"),
        ({"architectures": ["Qwen2ForCausalLM"]}, "--speculate draft"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(folder, plain_head, tmp_path, changes, message):
    with pytest.raises(StartupError, match=message):
        Rig(folder, speculate="eagle3", draft_model=str(plain_head.save(tmp_path, **changes)))


IDS = "eagle_aux_hidden_state_layer_ids"


@pytest.mark.parametrize(
    ("layout", "config", "inputs_of"),
    [
        ("authors", {}, (2, 16, 29)),
        ("speculators", {IDS: [2, 16, 29]}, (2, 16, 29)),
        ("speculators", {IDS: [1, 15, 28]}, (1, 15, 28)),
        ("specforge", {IDS: [3, 16, 29]}, (3, 16, 29)),  # written for vLLM
        ("specforge", {"eagle_config": {"layer_ids": [3, 16, 29]}}, (3, 16, 29)),
        ("specforge", {"eagle_config": {IDS: [1, 15, 28]}}, (2, 16, 29)),
        ("specforge", {"eagle_config": {IDS: [2, 10, 20]}}, (3, 11, 21)),
        ("specforge", {"eagle_config": {IDS: [2, 16, 29]}}, (2, 16, 29)),
        ("specforge", {"eagle_config": {IDS: [20, 26, 32]}}, (20, 26, 32)),
        ("specforge", {"eagle_config": {IDS: [2, 16, 29]}, "trunkline_format": 1}, (3, 17, 30)),
        ("modelopt", {"eagle_config": {IDS: [2, 16, 29], "next_layer_regular": True}}, (3, 17, 30)),
    ],
    ids=str,
)
def test_layer_ids_mean_what_their_exporter_meant(folder, plain_head, tmp_path, layout, config, inputs_of):
    model = replace(read_model_config(FolderSource(folder)), layers=32)
    assert read_head_config(plain_head.save(tmp_path, layout, **config), model).aux_layers == inputs_of


def test_a_tensor_that_would_be_left_out_is_named(folder, oracle, tmp_path):
    head = PlainHead(oracle.model, fc_norm=True).save(tmp_path, fc_norm=False)
    with pytest.raises(StartupError, match=r"holds fc_norm\.0\.weight"):
        Rig(folder, speculate="eagle3", draft_model=str(head))


def test_a_pickle_is_read_for_its_tensors_alone(folder, plain_head, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    path = plain_head.save(tmp_path, "authors") / "pytorch_model.bin"
    whole = path.read_bytes()
    torch.save({"fc.weight": MakesAFolder()}, path)
    for content in path.read_bytes(), whole[:-100], b"":
        path.write_bytes(content)
        with pytest.raises(StartupError, match=r"pytorch_model\.bin"):
            Rig(folder, speculate="eagle3", draft_model=str(tmp_path))
    assert not (tmp_path / "made").exists()


def test_a_draft_model_with_another_vocabulary_is_refused(folder, tmp_path):
    save_tiny("llama", tmp_path, vocab_size=400, num_hidden_layers=1)
    with pytest.raises(StartupError, match=r"400 tokens.* has 320"):
        Rig(folder, speculate="draft", draft_model=str(tmp_path))


def test_a_head_is_not_taken_for_a_draft_model(folder, drafters):
    with pytest.raises(StartupError, match="use --speculate eagle3"):
        Rig(folder, **drafters["chain"] | {"speculate": "draft"})
