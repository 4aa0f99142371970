from array import array
from dataclasses import replace

import pytest

from tests.text.vocabulary import BOS, EOS, TEMPLATE, save_byte_tokenizer
from trunkline.errors import ContextError, RequestError
from trunkline.frontend.chat.conversation import CHAT_FIELDS, read_conversation
from trunkline.frontend.fields import record
from trunkline.frontend.pins.prefix import read_prefix
from trunkline.frontend.prepare import Preparer
from trunkline.frontend.request import Options, Request
from trunkline.messages import EngineInfo
from trunkline.records import common_length
from trunkline.sources.folder import FolderSource
from trunkline.text.encoders import RawEncoder
from trunkline.text.template import load_template
from trunkline.text.tokenizer import load_tokenizer

INFO = EngineInfo("cpu", "float32", 200, 0, 16, max_model_len=200, vocab_size=320, eos_tokens=frozenset({9}))
# The system message goes inside the first user turn, roles must alternate, and content is trimmed.
FOLDING = (
    "{% set system = messages[0].content if messages[0].role == 'system' %}"
    "{% for message in messages if message.role != 'system' %}"
    "{% if (message.role == 'user') != (loop.index0 is even) %}{{ raise_exception('alternate') }}{% endif %}"
    "[{{ system ~ ' | ' if loop.first and system }}{{ message.content | trim }}]{% endfor %}"
)
# Nothing parts the messages, so a token can straddle two.
BARE = "{% for message in messages %}{{ message.content }}{% endfor %}"
MARK = {"type": "ephemeral"}


def say(role, content, **extra):
    return {"role": role, "content": content, **extra}


def make(folder, template=TEMPLATE):
    save_byte_tokenizer(folder, template=template, merges=[("e", "s")])
    tokenizer = load_tokenizer(FolderSource(folder), required=True)
    return Preparer(tokenizer, load_template(FolderSource(folder), None), INFO), tokenizer


def submit_chat(preparer, messages, **options):
    conversation = read_conversation(record(CHAT_FIELDS).check({"messages": messages}, ""))
    return preparer.prepare(Request(conversation, Options(**options))).submit


def test_text_and_chat_each_get_one_start_token(tmp_path):
    preparer, _ = make(tmp_path)
    assert preparer.prepare(Request("hi", Options())).submit.prompt.count(BOS) == 1
    assert submit_chat(preparer, [say("user", "hi")]).prompt.count(BOS) == 1


@pytest.mark.parametrize(
    ("template", "messages", "pinned"),
    [
        (TEMPLATE, [say("system", "é", cache_control=MARK), say("user", "é")], "<s><|turn|>system\né</s>\n"),
        (
            TEMPLATE,
            [
                say(
                    "user",
                    [{"type": "text", "text": "🙂a", "cache_control": MARK}, {"type": "text", "text": "🙂a"}],
                )
            ],
            "<s><|turn|>user\n🙂a",
        ),
        (FOLDING, [say("system", "rule", cache_control=MARK), say("user", "rule")], "[rule"),
        (FOLDING, [say("user", " a ", cache_control=MARK), say("assistant", "b"), say("user", "c")], "[a]"),
        (BARE, [say("system", "rule", cache_control=MARK), say("user", "s")], "rul"),
    ],
)
def test_cache_control_pins_up_to_its_place_in_any_template(tmp_path, template, messages, pinned):
    preparer, tokenizer = make(tmp_path, template)
    submit = submit_chat(preparer, messages)
    (pin,) = submit.pins
    assert tokenizer.decode(submit.prompt[: pin.length]) == pinned


def test_each_pin_has_its_own_time_to_live_and_an_uncached_request_has_none(tmp_path):
    preparer, _ = make(tmp_path)
    messages = [say("system", "a", cache_control={"ttl": "5m"}), say("user", "b", cache_control=MARK)]
    submit = submit_chat(preparer, messages, prefix_length=10**9, prefix_ttl=7)
    assert [pin.ttl for pin in submit.pins] == [300, 7, 7]
    assert submit.pins[-1].length == len(submit.prompt)
    assert submit_chat(preparer, messages, prefix_length=5, cache_prompt=False).pins == ()


@pytest.mark.parametrize("template", [TEMPLATE, FOLDING, BARE])
@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_pin_of_messages_is_a_prefix_of_every_chat_that_goes_on_from_them(tmp_path, template, turns):
    preparer, tokenizer = make(tmp_path, template)
    chat = [say("system", "a rule"), say("user", "some line"), say("assistant", "sure"), say("user", "so")]
    pinned = preparer.prepare_pin(read_prefix({"name": "n", "messages": chat[:turns]}), "").submit.prompt
    assert chat[turns - 1]["content"][:-1] in tokenizer.decode(pinned)
    for length in {max(turns, 2), 4}:
        assert submit_chat(preparer, chat[:length]).prompt[: len(pinned)] == pinned


@pytest.mark.parametrize("template", [TEMPLATE, FOLDING])
def test_a_model_with_checkpoints_gets_a_boundary_just_before_any_edit_or_reply(tmp_path, template):
    plain, tokenizer = make(tmp_path, template)
    preparer = Preparer(
        tokenizer, load_template(FolderSource(tmp_path), None), replace(INFO, checkpoint_tokens=8)
    )
    chat = [say("system", "a rule"), say("user", "user"), say("assistant", " é\n"), say("user", "so on")]
    whole = submit_chat(preparer, chat)
    assert submit_chat(plain, chat).boundaries == ()
    assert len(whole.boundaries) == len(chat)
    for number, boundary in enumerate(whole.boundaries[:-1], start=1):
        edited = [*chat[:number], {**chat[number], "content": "other"}, *chat[number + 1 :]]
        shared = common_length(whole.prompt, submit_chat(preparer, edited).prompt)
        assert 0 <= shared - boundary <= len("|assistant\n")
    assert tokenizer.decode(whole.prompt[whole.boundaries[-1] :]) in ("<|turn|>assistant\n", "")


def test_output_is_limited_to_the_room_that_the_prompt_leaves(tmp_path):
    preparer, _ = make(tmp_path)

    def limit(prompt_tokens, max_tokens):
        request = Request(array("i", [5] * prompt_tokens), Options(max_tokens=max_tokens))
        return preparer.prepare(request).submit.sampling.max_tokens

    assert [limit(150, None), limit(150, 10), limit(199, 10), limit(200, 0)] == [50, 10, 1, 0]
    with pytest.raises(RequestError, match=r"200 tokens.* 200"):
        limit(200, 1)


def test_both_the_models_and_the_tokenizers_end_tokens_stop_unless_ignored(tmp_path):
    preparer, _ = make(tmp_path)

    def stops(**options):
        return preparer.prepare(
            Request("x", Options(stop_token_ids=[7], **options))
        ).submit.sampling.stop_tokens

    assert stops() == {7, 9, EOS}
    assert stops(ignore_eos=True) == {7}


def conversation_of(content, **fields):
    return read_conversation(record(CHAT_FIELDS).check({"messages": [say("user", content)], **fields}, ""))


@pytest.fixture
def tokenized_chars(monkeypatch):
    lengths, encode = [], RawEncoder.encode

    def spy(self, text, **options):
        lengths.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(RawEncoder, "encode", spy)
    return lengths


@pytest.mark.parametrize("piece", ["x", " ", "\u0301", "<s>"])
def test_a_huge_text_is_refused_without_being_tokenized(tmp_path, tokenized_chars, piece):
    preparer, _ = make(tmp_path)
    text = piece * (5_000_000 // len(piece))
    for prompt in (text, conversation_of(text), conversation_of("", chat_template_kwargs={text: 1})):
        with pytest.raises(RequestError, match="the limit is 4194304 characters"):
            preparer.count(Request(prompt, Options()), 2**20)
    assert not tokenized_chars


@pytest.mark.parametrize("length", [300, 300_000, 5_000_000])
def test_an_over_long_prompt_is_refused_with_its_figures(tmp_path, tokenized_chars, length):
    preparer, _ = make(tmp_path)
    with pytest.raises(ContextError) as refusal:
        preparer.prepare(Request(conversation_of("x" * length), Options()))
    whole = length + len("..user\n.\n.assistant\n")
    assert (refusal.value.limit, refusal.value.exact) == (200, length == 300)
    assert refusal.value.tokens == whole if refusal.value.exact else 200 < refusal.value.tokens < whole
    assert sum(tokenized_chars) < 200_000
