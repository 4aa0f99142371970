import json

import pytest
from transformers import PreTrainedTokenizerFast

from tests.text.families import TOOLS
from tests.text.vocabulary import save_byte_tokenizer
from trunkline.errors import RequestError, StartupError
from trunkline.sources.folder import FolderSource
from trunkline.text.template import Chat, load_template

HELLO = Chat([{"role": "user", "content": "hello"}])


def test_a_template_file_from_windows_renders_as_a_clean_one(tmp_path):
    save_byte_tokenizer(tmp_path)
    (tmp_path / "mine.jinja").write_bytes(b"\xef\xbb\xbf{{ bos_token }}A\r\n{{ messages[0].content }}\r\n")
    assert load_template(FolderSource(tmp_path), tmp_path / "mine.jinja").render(HELLO) == "<s>A\nhello"


def test_the_models_template_is_found_wherever_it_is_kept(tmp_path):
    save_byte_tokenizer(
        tmp_path, template=[{"name": "rag", "template": "R"}, {"name": "default", "template": "D"}]
    )
    assert load_template(FolderSource(tmp_path), None).render(HELLO) == "D"
    (tmp_path / "chat_template.jinja").write_text("F")
    assert load_template(FolderSource(tmp_path), None).render(HELLO) == "F"


@pytest.mark.parametrize(("content", "cause"), [(b"{% if %}", "not valid"), (b"\xff\xfe", "UTF-8")])
def test_a_bad_template_file_stops_start_up(tmp_path, content, cause):
    (tmp_path / "mine.jinja").write_bytes(content)
    with pytest.raises(StartupError, match=cause):
        load_template(FolderSource(tmp_path), tmp_path / "mine.jinja")


@pytest.mark.parametrize(("source", "cause"), [(None, "--chat-template"), ("{{ 1 / 0 }}", "division")])
def test_a_missing_or_failing_template_fails_only_the_request(tmp_path, source, cause):
    save_byte_tokenizer(tmp_path, template=source)
    with pytest.raises(RequestError, match=cause):
        load_template(FolderSource(tmp_path), None).render(HELLO)


@pytest.mark.parametrize("ending", ["", "\r\n"])
def test_a_template_file_renders_the_same_from_any_editor(tmp_path, ending):
    source = "{% for m in messages %}\r\n{{ m.content }}\r\n{% endfor %}" + ending
    (tmp_path / "mine.jinja").write_bytes(source.encode("utf-8-sig"))
    template = load_template(FolderSource(tmp_path), tmp_path / "mine.jinja")
    assert template.render(Chat([{"role": "user", "content": "hi"}])) == "hi\n"


@pytest.mark.parametrize(("content", "cause"), [(b"\r\n", "empty"), ("{{ 1 }}".encode("utf-16-le"), "UTF-8")])
def test_a_template_file_that_is_no_template_is_refused(tmp_path, content, cause):
    (tmp_path / "mine.jinja").write_bytes(content)
    with pytest.raises(StartupError, match=cause):
        load_template(FolderSource(tmp_path), tmp_path / "mine.jinja")


def test_a_templates_last_blank_line_counts_and_is_warned_of(tmp_path, caplog):
    (tmp_path / "mine.jinja").write_bytes(b"{{ 'assistant' }}\r\n\r\n")
    template = load_template(FolderSource(tmp_path), tmp_path / "mine.jinja")
    assert template.render(Chat([{"role": "user", "content": "hi"}])) == "assistant\n"
    assert "ends with blank lines" in caplog.text


NAMED = [{"name": "tool_use", "template": "T{{ tools | tojson }}"}, {"name": "default", "template": "D"}]
TOOL_FILE = "additional_chat_templates/tool_use.jinja"


@pytest.mark.parametrize(
    ("configured", "files"),
    [
        (NAMED, {}),
        (NAMED, {"chat_template.jinja": "F"}),
        (NAMED, {"chat_template.jinja": "F", TOOL_FILE: "G{{ tools | length }}"}),
        ("C", {"additional_chat_templates/default.jinja": "E", "chat_template.jinja": "F"}),
        ("C", {"chat_template.json": '{"chat_template": "J"}'}),
    ],
)
def test_templates_are_ranked_and_chosen_as_in_transformers(tmp_path, configured, files):
    save_byte_tokenizer(tmp_path, template=configured)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text()) | {"bos_token": "<s>"}
    (tmp_path / "additional_chat_templates").mkdir()
    for name, content in (files | {"tokenizer_config.json": json.dumps(config)}).items():
        (tmp_path / name).write_text(content)
    ours, theirs = (
        load_template(FolderSource(tmp_path), None),
        PreTrainedTokenizerFast.from_pretrained(tmp_path),
    )
    for tools in (None, TOOLS):
        expected = theirs.apply_chat_template(HELLO.messages, tools=tools, tokenize=False)
        assert ours.render(Chat(HELLO.messages, tools=tools or ())) == expected


@pytest.mark.parametrize(("configured", "has_processor"), [(None, False), ("C", True)])
def test_chat_template_json_is_a_processors_first_choice_and_anyones_last(
    tmp_path, configured, has_processor
):
    save_byte_tokenizer(tmp_path, template=configured)
    (tmp_path / "chat_template.json").write_text('{"chat_template": "J"}', encoding="utf-8-sig")
    if has_processor:
        (tmp_path / "preprocessor_config.json").write_text("{}")
    assert load_template(FolderSource(tmp_path), None).render(HELLO) == "J"


@pytest.mark.parametrize("configured", [7, ["T"], [{"name": "default"}]])
def test_a_malformed_list_of_templates_is_named(tmp_path, configured):
    save_byte_tokenizer(tmp_path, template=configured)
    with pytest.raises(StartupError, match=r"tokenizer_config\.json: chat_template must be"):
        load_template(FolderSource(tmp_path), None)
