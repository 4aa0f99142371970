from pathlib import Path

import pytest

from trunkline.engine.client import EngineClient
from trunkline.errors import StartupError
from trunkline.frontend.pins.files import read_pin_file
from trunkline.frontend.startup import start_frontend
from trunkline.settings import Settings


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rules.txt", b"one\ntwo"),
        ("rules.md", b"\xef\xbb\xbfone\r\ntwo\r\n"),
        ("rules.TXT", b"one\r\ntwo\r\n\r\n \r\n"),
        ("rules.JSON", b'\xef\xbb\xbf{"messages":\r\n[{"role": "system", "content": "one\\ntwo"}]}\r\n'),
    ],
)
def test_a_pin_file_reads_the_same_from_any_editor(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    prefix = read_pin_file(tmp_path / name)
    assert prefix.name == "rules"
    assert prefix.prompt.chat.messages == [{"role": "system", "content": "one\ntwo"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.txt", b"\n"), ("a.txt", b"\xff"), ("a.json", b"{"), ("a.json", b"[]"), ("a.json", b"[" * 9999)],
    ids=["empty", "binary", "broken", "list", "deep"],
)
def test_a_bad_pin_file_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(StartupError, match=name):
        read_pin_file(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_a_pin_file_from_powershell_is_told_to_be_utf_8(tmp_path, encoding):
    (tmp_path / "rules.txt").write_text("one\r\ntwo", encoding)
    with pytest.raises(StartupError, match="save it as UTF-8"):
        read_pin_file(tmp_path / "rules.txt")


def test_a_huge_pin_file_is_refused_by_its_size(tmp_path):
    with (tmp_path / "weights.bin").open("wb") as file:
        file.truncate(32 * 2**20 + 1)
    with pytest.raises(StartupError, match="over the limit of 32 MiB"):
        read_pin_file(tmp_path / "weights.bin")


def test_two_pin_files_cannot_replace_each_other(tmp_path):
    paths = (tmp_path / "rules.txt", tmp_path / "rules.md")
    for path in paths:
        path.write_text("text")
    with pytest.raises(StartupError, match="both be named 'rules'"):
        start_frontend(Settings(model=str(tmp_path), pin=paths), EngineClient())


def test_a_folder_is_its_text_files_in_the_order_of_their_names(tmp_path, caplog, monkeypatch):
    files = {
        "b.md": b"\xef\xbb\xbftwo\r\n\r\n",
        "C/d.py": b"three\n",
        "A.TXT": b"one",
        "empty.txt": b"\n",
        "logo.png": b"\x89PNG\0",
        "paper.pdf": b"%PDF-1.4",
        ".git/config": b"hidden",
        **dict.fromkeys(["b.md~", "~$lock.docx", "#b.md#", "b.BAK"], b"stale"),
    }
    for name, content in files.items():
        (path := tmp_path / "my.docs" / name).parent.mkdir(exist_ok=True)
        path.write_bytes(content)
    monkeypatch.chdir(tmp_path / "my.docs")
    prefix = read_pin_file(Path())
    texts = {"A.TXT": "one", "b.md": "two", "C/d.py": "three"}
    expected = "\n\n".join(f'<document name="{name}">\n{text}\n</document>' for name, text in texts.items())
    assert (prefix.name, prefix.prompt.chat.messages) == (
        "my.docs",
        [{"role": "system", "content": expected}],
    )
    assert "'logo.png', 'paper.pdf'" in caplog.text


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("é".encode("latin-1"), "a.txt is not UTF-8"),
        ("é".encode("utf-16"), "a.txt is not UTF-8"),
        (b" ", "no text"),
    ],
)
def test_a_folder_whose_text_cannot_all_be_read_is_refused(tmp_path, content, problem):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(StartupError, match=problem):
        read_pin_file(tmp_path)
