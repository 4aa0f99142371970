"""A grammar that is slow or fails is its own request's affair."""

import json
import threading

import pytest
from llguidance import LLParserLimits

from tests.engine.rig import Rig, random_tokens
from tests.text.vocabulary import EOS, save_byte_tokenizer
from tests.tiny import VOCAB_SIZE, save_tiny_llama
from trunkline.runner import matching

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


def test_drafts_change_no_reply_that_follows_a_grammar(model, rig):
    drafting = Rig(model[0], speculate="draft", draft_model=str(model[0]), draft_steps=3)
    how = DIGITS | {"grammar": r"start: /[^a-m]{60}/", "choices": 2}
    reply = drafting.ask(random_tokens(9, 0), 300, **how)
    assert reply.outputs == rig.ask(random_tokens(9, 0), 300, **how).outputs
    assert reply.speculation.tokens > reply.speculation.steps
