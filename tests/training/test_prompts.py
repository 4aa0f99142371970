import json
from itertools import islice
from random import Random

import pytest

from tests.text.vocabulary import save_byte_tokenizer
from trunkline.errors import RequestError, StartupError
from trunkline.sources.folder import FolderSource
from trunkline.text.tokenizer import load_tokenizer
from trunkline.training.prompts import Prompter, read_prompts, split


def user(text):
    return [{"role": "user", "content": text}]


def test_lines_are_read_as_people_save_them(tmp_path):
    (path := tmp_path / "p.txt").write_bytes("\ufeffWhy?\r\n\r\n  {x} é \r\nWhy?".encode())
    assert read_prompts(path) == [user("Why?"), user("{x} é")]


def test_json_lines_give_chats_without_their_last_reply_or_plain_text(tmp_path):
    entries = [{"messages": [*user("a"), {"role": "assistant", "content": "b"}]}, {"prompt": "c"}]
    entries.append({"messages": user("a"), "id": 3})
    (path := tmp_path / "p.JSONL").write_text("\n".join(map(json.dumps, entries)))
    assert read_prompts(path) == [user("a"), "c"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "line 2"),
        ('{"text": "a"}', 'line 2.*"prompt"'),
        ('{"messages": [{"role": "user"}]}', "line 2"),
        ('{"prompt": "\\ud800"}', "line 2"),
        ('{"prompt":"a"}', "at least two"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, line, cause):
    (path := tmp_path / "p.jsonl").write_text('{"prompt": "a"}\n' + line)
    with pytest.raises(StartupError, match=cause):
        read_prompts(path)


@pytest.mark.parametrize("size", [2, 13, 100])
def test_held_out_prompts_are_never_trained_on(size):
    learned, held_out = split(list(range(size)))
    assert 0 < len(held_out) <= len(learned)
    assert sorted(learned + held_out) == list(range(size))


def test_the_model_finishes_the_users_message_and_then_answers_it(model):
    tokenizer = load_tokenizer(FolderSource(model), required=True)
    conversation = next(Prompter(FolderSource(model), 4096).self_written(Random(1), held_out=False))

    question = next(conversation)
    answer = conversation.send([*tokenizer.encode(" of all this and more? And", add_special_tokens=False), 2])

    assert (question.recorded, answer.recorded) == (False, True)
    ending = " of all this and more?</s>\n<|turn|>assistant\n"
    assert tokenizer.decode(answer.prompt) == tokenizer.decode(question.prompt) + ending


def test_a_model_without_a_template_continues_plain_text_within_its_context(tmp_path):
    tokenizer = save_byte_tokenizer(tmp_path, template=None)
    conversations = Prompter(FolderSource(tmp_path), 16).from_prompts(
        [user("abcdefghijklmnop")], Random(0), held_out=False
    )
    turns = [next(each) for each in islice(conversations, 2)]
    assert [(tokenizer.decode(turn.prompt), turn.max_tokens) for turn in turns] == [("abcop\n\n", 8)] * 2


def test_a_chat_that_the_template_refuses_is_found_at_the_start(model):
    with pytest.raises(RequestError, match="as you wish"):
        Prompter(FolderSource(model), 128).check([user("refuse me")])
