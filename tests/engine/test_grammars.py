"""A grammar that is slow or fails is its own request's affair."""

import json
import re
import threading
from itertools import product

import pytest
from llguidance import LLParserLimits

from tests.engine.rig import Rig, random_tokens
from tests.text.vocabulary import EOS, save_byte_tokenizer
from tests.tiny import VOCAB_SIZE, save_tiny_llama
from trunkline.runner import matching
from trunkline.runner.runner import Runner

DIGITS = {"grammar": "start: /[0-9]{6}/", "stop_tokens": frozenset([EOS])}
WORDS = {"type": "string", "pattern": r"^(?:\S+\s+){0,49}\S+$", "maxLength": 400}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """As in Gemma 3 1B, the tokenizer has one token more than the model."""
    folder = save_tiny_llama(tmp_path_factory.mktemp("model"))
    tokenizer = save_byte_tokenizer(folder)
    tokenizer.add_special_tokens([f"<extra{n}>" for n in range(VOCAB_SIZE + 1 - tokenizer.get_vocab_size())])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder, tokenizer


@pytest.fixture(scope="module")
def rig(model):
    return Rig(model[0])


def test_a_tokenizer_may_be_longer_than_the_models_vocabulary(model, rig):
    reply = rig.ask(random_tokens(9, 0), 20, choices=3, temperature=1, seed=0, **DIGITS)
    assert reply.finish_reasons == ["stop"] * 3
    assert all(len(text := model[1].decode(output)) == 6 and text.isdigit() for output in reply.outputs)


def test_a_grammar_that_does_not_compile_fails_alone(rig):
    broken = rig.submit(random_tokens(9, 0), grammar="start: missing")
    guided, free = rig.submit(random_tokens(9, 0), 20, **DIGITS), rig.submit(random_tokens(9, 0))
    rig.finish()
    assert (broken.failure, broken.output) == ("grammar", [])
    assert (guided.finish_reasons, free.finish_reasons) == (["stop"], ["length"])


def test_a_reply_that_outgrows_the_limits_spoils_no_later_one(model, rig, monkeypatch):
    """Only one of the two ways is costly."""
    monkeypatch.setattr(matching, "_LIMITS", LLParserLimits(step_lexer_fuel=2000))
    grammar = f'start: "a" costly | "b" /[0-9]{{3}}/\ncostly: %json {json.dumps(WORDS)}'
    for first, failure, reasons in [("a", "grammar", []), ("b", None, ["stop"])] * 2:
        bias = {model[1].token_to_id(first): 100.0}
        reply = rig.ask(random_tokens(9, 0), 60, logit_bias=bias, **DIGITS | {"grammar": grammar})
        assert (reply.failure, reply.finish_reasons) == (failure, reasons)
        assert reply.output[0] in bias


def test_a_slow_grammar_holds_up_neither_the_step_nor_other_grammars(rig, monkeypatch):
    compile_now, may_compile = matching.LLMatcher, threading.Event()

    def compile_slowly(vocabulary, grammar, **options):
        assert "slow" not in grammar or may_compile.wait(60)
        return compile_now(vocabulary, grammar, **options)

    monkeypatch.setattr(matching, "LLMatcher", compile_slowly)
    slow = rig.submit(random_tokens(9, 0), 20, **DIGITS | {"grammar": 'start: "slow"'})
    others = [rig.submit(random_tokens(9, 0), 20, **DIGITS), rig.submit(random_tokens(9, 0))]
    while not all(reply.finish_reasons for reply in others):
        rig.step()
    assert (slow.output, slow.failure) == ([], None)
    may_compile.set()
    rig.finish()
    assert (len(slow.output), slow.finish_reasons) == (5, ["stop"])
    assert not rig.runner.masker._requests


def test_a_tokenizer_that_grammars_cannot_use_fails_only_requests_with_one(tmp_path):
    rig = Rig(save_tiny_llama(tmp_path))
    assert rig.ask([5, 6], **DIGITS).failure == "grammar"
    assert rig.ask([5, 6]).finish_reasons == ["length"]


@pytest.mark.parametrize("mode", ["plain", "planned ahead", "drafts", "preempted"])
def test_stop_tokens_wait_for_min_tokens_unless_the_grammar_has_ended(model, rig, mode, monkeypatch):
    monkeypatch.setattr(Runner, "lookahead", int(mode == "planned ahead"))  # as on a GPU
    drafter = {"speculate": "draft", "draft_model": str(model[0]), "draft_steps": 3}
    tested = Rig(model[0], **{"drafts": drafter, "preempted": {"cache_tokens": 64}}.get(mode, {}))
    stops, prompt = frozenset([EOS, 9]), random_tokens(9, 0)
    eager = {"stop_tokens": stops | {VOCAB_SIZE}, "logit_bias": {9: 100.0}, "choices": 2, "seed": 1}
    cases = list(product([1, 2, 3, 4, 23], [0, 1.5]))
    free = [tested.submit(prompt, 40, min_tokens=n, temperature=heat, **eager) for n, heat in cases]
    guided = {
        (pattern, length): tested.submit(
            prompt, 40, min_tokens=11, temperature=1.5, top_p=0.9, grammar=f"start: /{pattern}/", **eager
        )
        for pattern, length in [("[0-9]{6}", 6), ("[0-9]*", 11)]
    }
    tested.finish()
    for (length, heat), reply in zip(cases, free, strict=True):
        banned = rig.ask(
            prompt, length, temperature=heat, **eager | {"logit_bias": dict.fromkeys(stops, -100)}
        )
        assert reply.outputs == [[*output, 9] for output in banned.outputs]
    for (pattern, length), reply in guided.items():
        assert reply.finish_reasons == ["stop"] * 2
        assert [len(output) for output in reply.outputs] == [length + 1] * 2
        assert all(re.fullmatch(pattern, model[1].decode(output[:-1])) for output in reply.outputs)
    assert (tested.stats.preemptions > 0) == (mode == "preempted")
    assert any(reply.speculation.tokens > reply.speculation.steps for reply in free) == (mode == "drafts")


def test_drafts_change_no_reply_that_follows_a_grammar(model, rig):
    drafting = Rig(model[0], speculate="draft", draft_model=str(model[0]), draft_steps=3)
    how = DIGITS | {"grammar": r"start: /[^a-m]{60}/", "choices": 2}
    reply = drafting.ask(random_tokens(9, 0), 300, **how)
    assert reply.outputs == rig.ask(random_tokens(9, 0), 300, **how).outputs
    assert reply.speculation.tokens > reply.speculation.steps
