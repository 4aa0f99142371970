import pytest

from tests.text.vocabulary import save_byte_tokenizer
from trunkline.errors import RequestError, StartupError
from trunkline.text.template import Chat, load_template

HELLO = Chat([{"role": "user", "content": "hello"}])


def test_a_template_file_from_windows_renders_as_a_clean_one(tmp_path):
    save_byte_tokenizer(tmp_path)
    (tmp_path / "mine.jinja").write_bytes(b"\xef\xbb\xbf{{ bos_token }}A\r\n{{ messages[0].content }}\r\n")
    assert load_template(tmp_path, tmp_path / "mine.jinja").render(HELLO) == "<s>A\nhello"


def test_the_models_template_is_found_wherever_it_is_kept(tmp_path):
    save_byte_tokenizer(
        tmp_path, template=[{"name": "rag", "template": "R"}, {"name": "default", "template": "D"}]
    )
    assert load_template(tmp_path, None).render(HELLO) == "D"
    (tmp_path / "chat_template.jinja").write_text("F")
    assert load_template(tmp_path, None).render(HELLO) == "F"


@pytest.mark.parametrize(("content", "cause"), [(b"{% if %}", "not valid"), (b"\xff\xfe", "UTF-8")])
def test_a_bad_template_file_stops_start_up(tmp_path, content, cause):
    (tmp_path / "mine.jinja").write_bytes(content)
    with pytest.raises(StartupError, match=cause):
        load_template(tmp_path, tmp_path / "mine.jinja")


@pytest.mark.parametrize(("source", "cause"), [(None, "--chat-template"), ("{{ 1 / 0 }}", "division")])
def test_a_missing_or_failing_template_fails_only_the_request(tmp_path, source, cause):
    save_byte_tokenizer(tmp_path, template=source)
    with pytest.raises(RequestError, match=cause):
        load_template(tmp_path, None).render(HELLO)


@pytest.mark.parametrize("ending", ["", "\r\n"])
def test_a_template_file_renders_the_same_from_any_editor(tmp_path, ending):
    source = "{% for m in messages %}\r\n{{ m.content }}\r\n{% endfor %}" + ending
    (tmp_path / "mine.jinja").write_bytes(source.encode("utf-8-sig"))
    template = load_template(tmp_path, tmp_path / "mine.jinja")
    assert template.render(Chat([{"role": "user", "content": "hi"}])) == "hi\n"


@pytest.mark.parametrize(("content", "cause"), [(b"\r\n", "empty"), ("{{ 1 }}".encode("utf-16-le"), "UTF-8")])
def test_a_template_file_that_is_no_template_is_refused(tmp_path, content, cause):
    (tmp_path / "mine.jinja").write_bytes(content)
    with pytest.raises(StartupError, match=cause):
        load_template(tmp_path, tmp_path / "mine.jinja")


def test_a_templates_last_blank_line_counts_and_is_warned_of(tmp_path, caplog):
    (tmp_path / "mine.jinja").write_bytes(b"{{ 'assistant' }}\r\n\r\n")
    template = load_template(tmp_path, tmp_path / "mine.jinja")
    assert template.render(Chat([{"role": "user", "content": "hi"}])) == "assistant\n"
    assert "ends with blank lines" in caplog.text
