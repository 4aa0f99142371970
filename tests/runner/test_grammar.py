"""Random walks through the masks stand for the worst model there can be."""

import json
from array import array

import numpy as np
import pytest

from tests.text.families import HARMONY, HARMONY_MARKERS, MARKERS, NOTE, TEMPLATES, THINKING, TOOLS, WEATHER
from tests.text.vocabulary import EOS, save_byte_tokenizer
from trunkline.errors import GrammarError, RequestError
from trunkline.frontend.generation import Choice
from trunkline.frontend.prepare import Preparer
from trunkline.messages import EngineInfo, Generated
from trunkline.records import Sampling
from trunkline.runner.matching import Matchers, load_vocabulary
from trunkline.server.openai.routes import read_chat
from trunkline.sources.folder import FolderSource
from trunkline.text.calls import ToolCall, dump
from trunkline.text.formats.writing import write_calls
from trunkline.text.reply import merge
from trunkline.text.template import load_template
from trunkline.text.tokenizer import load_tokenizer

INFO = EngineInfo("cpu", "float32", 4096, 0, 16, 4096, vocab_size=320, eos_tokens=frozenset({EOS}))
SCHEMA = {
    "type": "json_schema",
    "json_schema": {"schema": WEATHER["parameters"] | {"additionalProperties": False}},
}


class Rig:
    def __init__(self, folder, template, special=True, **body):
        backend = save_byte_tokenizer(folder, template=template)
        markers = MARKERS + HARMONY_MARKERS
        backend.add_special_tokens(markers) if special else backend.add_tokens(markers * (special is None))
        backend.save(str(folder / "tokenizer.json"))
        self.tokenizer = load_tokenizer(FolderSource(folder), required=True)
        _, (request,) = read_chat({"messages": [{"role": "user", "content": "?"}], **body}, "")
        self.job = Preparer(self.tokenizer, load_template(FolderSource(folder), None), INFO).prepare(request)
        vocabulary = load_vocabulary(FolderSource(folder), INFO.vocab_size, INFO.eos_tokens)
        self.matchers = Matchers(vocabulary, INFO.vocab_size, self.job.submit.sampling)

    def allowed(self, output, choice=0):
        mask = self.matchers.mask_after(choice, array("i", output))
        return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8))).tolist()

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).tolist()

    def write(self, name, /, **arguments):
        return write_calls([ToolCall("123456789", name, dump(arguments))], self.job.syntax.calls)

    def accepts(self, text):
        tokens = [*self.encode(text), EOS]
        return all(token in self.allowed(tokens[:index]) for index, token in enumerate(tokens))

    def walk(self, seed, output=()):
        random, output = np.random.default_rng(seed), list(output)
        while self.job.submit.sampling.stop_tokens.isdisjoint(output):
            output.append(int(random.choice(self.allowed(output))))
        choice = Choice(self.tokenizer, self.job)
        choice.add(Generated(0, 0, output, None, "stop"))
        return merge(choice.parts)


def assert_fits_weather(arguments):
    assert arguments.pop("city") in ("Oslo", "東京", "7")
    assert arguments.pop("days", 1) in range(1, 10)
    assert all(isinstance(item, bool) for item in arguments.pop("from", []))
    assert not arguments


@pytest.mark.parametrize("special", [True, False, None], ids=["special", "spelled", "added"])
@pytest.mark.parametrize("family", TEMPLATES)
def test_a_forced_call_ends_and_fits_its_schema_in_any_template(tmp_path, family, special):
    rig = Rig(tmp_path, TEMPLATES[family], special, tools=TOOLS[:1], tool_choice="required")
    for seed in range(4):
        calls = rig.walk(seed)
        assert {call.name for call in calls} == {"get-weather"}
        for call in calls:
            assert_fits_weather(json.loads(call.text))


def test_a_free_text_argument_in_tags_ends_at_its_closing_tag(tmp_path):
    rig = Rig(tmp_path, TEMPLATES["xml"], tools=TOOLS, tool_choice={"function": NOTE})
    call = "<tool_call>\n<function=note>\n<parameter=text>\n{}\n</parameter>\n</function>\n</tool_call>"
    assert rig.accepts(call.format("a < b\n</p>"))
    assert not rig.accepts(call.format("a\n</parameter>\nb"))


@pytest.mark.parametrize("special", [True, False])
def test_reasoning_is_free_and_the_answer_is_not(tmp_path, special):
    rig = Rig(tmp_path, THINKING, special, response_format=SCHEMA)
    assert rig.accepts('<think>\n{ a < b\n</think>\n\n{"city": "Oslo"}')
    assert rig.accepts('{"city": "Oslo"}')
    assert not rig.accepts("<think>\nhm\n</think>\n\nOslo")
    assert not rig.accepts('{"city":    "Oslo"}')


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("family", [*TEMPLATES, pytest.param(HARMONY, id="harmony")])
def test_a_strict_tool_binds_its_calls_and_leaves_text_free(tmp_path, family, special):
    rig = Rig(
        tmp_path, TEMPLATES.get(family, family), special, tools=[{"function": WEATHER | {"strict": True}}]
    )
    call = rig.write("get-weather", city="Oslo")
    assert rig.accepts("<|channel|>final<|message|>" * (family == HARMONY) + "It < rains [a lot].")
    assert rig.accepts(call)
    assert not rig.accepts(call.replace("Oslo", "Rome"))


def test_masks_do_not_depend_on_the_order_in_which_outputs_come(tmp_path):
    rig = Rig(tmp_path, TEMPLATES["hermes"], response_format=SCHEMA)

    def allowed(output, choice=0):
        try:
            return rig.allowed(output, choice)
        except GrammarError:
            return None

    texts = ['{"city": "Oslo", "days": 3}</s>a', '{"city": "7"}</s>', '{"city": "Rome"}']
    outputs = [tokens[:end] for tokens in map(rig.encode, texts) for end in range(len(tokens) + 1)]
    fresh = [allowed(output, choice) for choice, output in enumerate(outputs, start=1)]
    assert fresh[0] == rig.encode("{")
    assert fresh[-1] is None
    for index in np.random.default_rng(0).integers(len(outputs), size=300):
        assert allowed(outputs[index]) == fresh[index]


def held_to(schema):
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def test_a_short_schema_that_dictates_a_gigabyte_is_followed_a_token_at_a_time(tmp_path):
    dictated = {"type": "array", "items": {"const": "a" * 10**4}, "minItems": 10**5}
    rig = Rig(tmp_path, TEMPLATES["hermes"], response_format=held_to({"anyOf": [{"const": 1}, dictated]}))
    assert "no_forcing" in rig.job.submit.sampling.grammar
    assert rig.allowed(rig.encode('["aa')) == rig.encode("a")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"$ref": "#"}, "cannot be enforced"),
        ({"type": "string", "pattern": r"(?i)\pL" * 30_000}, "too complex"),
    ],
    ids=["endless", "slow"],
)
def test_a_schema_that_is_endless_or_slow_to_compile_is_refused_behind_reasoning_too(tmp_path, schema, cause):
    with pytest.raises(RequestError, match=cause):
        Rig(tmp_path, THINKING, response_format=held_to(schema))


def test_a_vocabulary_may_lack_the_last_of_the_tokenizers_ordinary_tokens(tmp_path):
    size = save_byte_tokenizer(tmp_path, merges=[("{", "}")]).get_vocab_size() - 1
    matchers = Matchers(
        load_vocabulary(FolderSource(tmp_path), size, [EOS]), size, Sampling(1, grammar="start: /[{}]+/")
    )
    assert np.unpackbits(np.frombuffer(matchers.mask_after(0, array("i")), np.uint8)).sum() == 2
