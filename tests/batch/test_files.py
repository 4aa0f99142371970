"""What is made of the two files before a model loads."""

import codecs
import json
import logging
import os
import resource
import tracemalloc
from contextlib import closing
from types import SimpleNamespace

import pytest
from openai.types import BatchError

from tests.batch.support import CHAT, line, read_results
from trunkline.batch import input_file, progress
from trunkline.batch.input_file import open_input, parse_request
from trunkline.batch.lines import BatchFileError
from trunkline.batch.output_file import OutputFile
from trunkline.batch.progress import Progress, Tally
from trunkline.batch.results import Recipient
from trunkline.batch.survey import Survey
from trunkline.batch.worklist import open_worklist
from trunkline.errors import GenerationError

CLEAN = line("a") + line("b", prompt="one\u2028two\x85é") + line("c")


def recipient(text):
    request = parse_request(text)
    return Recipient(request.custom_id, request.url, request.digest())


def answer(text, model="tiny"):
    return recipient(text).response({"model": model, "choices": []}) + b"\n"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output.jsonl"


@pytest.fixture
def survey(tmp_path, output):
    """Goes as far as a run does without a model, and returns the requests that are left to do."""

    def run(content):
        (path := tmp_path / "input.jsonl").write_bytes(content)
        with open_input(path) as source, closing(OutputFile(output)) as file, open_worklist() as worklist:
            Survey("tiny", source, file, worklist, Tally()).run(Progress(shows_bar=False))
            file.repair(without=worklist.stale_failures())
            for result in worklist.unwritten_refusals():
                file.append(result)
            return {request.custom_id: request for request in map(source.read, worklist.places())}

    return run


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace(b"\n", b"\r\n"),
        codecs.BOM_UTF8 + b"\r\n" + CLEAN,
        CLEAN.replace(b'{"custom_id', codecs.BOM_UTF8 + b'{"custom_id'),
        CLEAN.replace(b"\n", b"\n\n \t\n  "),
        CLEAN.rstrip(),
        CLEAN.replace(b"POST", b"post"),
        CLEAN.replace(b'"method": "POST", ', b""),
    ],
)
def test_a_file_as_people_save_it_has_the_same_requests(survey, output, saved):
    expected = {each["custom_id"]: each["body"] for each in map(json.loads, CLEAN.splitlines())}
    assert {custom_id: request.body for custom_id, request in survey(saved).items()} == expected
    assert output.read_bytes() == b""


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (CLEAN.decode().encode("utf-16"), "is UTF-16"),
        (CLEAN.decode().encode("utf-16-be"), "is UTF-16"),
        (b"[" + b",".join(CLEAN.splitlines()) + b"]\n", "is a JSON array"),
        (b"[\n" + b",\n".join(CLEAN.splitlines()) + b"\n]", "is a JSON array"),
        (CLEAN.replace(b"\n", b"\r"), "with CR alone"),
        (b'{"prompt": "a"}\n{"prompt": "b"}\n', "no request: at line 1, custom_id is required"),
        (b"id,prompt\na,hello\n", "no request: at line 1, the line is not valid JSON"),
    ],
)
def test_a_file_of_another_kind_is_refused_by_its_cause(survey, saved, cause):
    with pytest.raises(BatchFileError, match=cause):
        survey(saved)


@pytest.mark.parametrize(
    ("bad", "custom_id", "code", "words"),
    [
        (line("x")[:40] + b"\n", None, "invalid_json_line", "not valid JSON"),
        (b"[1, 2]\n", None, "invalid_json_line", "not a JSON object"),
        (b"[" * 5000 + b"\n", None, "invalid_json_line", "recursion limit"),
        (line("é").decode().encode("latin-1"), None, "invalid_json_line", "not UTF-8"),
        (line(7), None, "invalid_request", "custom_id must be a string"),
        (line("x", "/v1/embeddings"), "x", "invalid_url", "'/v1/chat/completions' or '/v1/completions'"),
        (line("x").replace(b"POST", b"GET"), "x", "invalid_request", "method must be 'POST'"),
        (line("x").replace(b"body", b"params"), "x", "invalid_request", "body is required"),
        (line("x").replace(b"about", rb"\ud800"), "x", "invalid_request", "lone surrogate"),
    ],
)
def test_a_bad_line_gets_its_own_error_once(survey, output, bad, custom_id, code, words):
    for _ in range(2):
        assert list(survey(bad + CLEAN)) == ["a", "b", "c"]
        (result,) = read_results(output)
    error = BatchError(**result["error"])
    assert (result["custom_id"], result["response"], error.code, error.line) == (custom_id, None, code, 1)
    assert words in error.message


def test_a_lone_surrogate_in_a_chat_is_replaced_as_the_server_does(survey):
    text = line("x", CHAT, messages=[{"role": "user", "content": "cut HALF"}]).replace(b"HALF", rb"\ud83d")
    assert survey(text)["x"].body["messages"][0]["content"] == "cut \ufffd"


def test_only_the_first_line_with_an_id_has_it(survey, output):
    assert survey(CLEAN + line("a", prompt="again"))["a"].body["prompt"] == "about a"
    (result,) = read_results(output)
    assert (result["custom_id"], result["error"]["line"]) == (None, 4)
    assert result["error"]["message"] == "custom_id 'a' is already used by line 1"


def test_a_line_past_the_limit_is_not_held_in_memory(survey, output, monkeypatch):
    monkeypatch.setattr(input_file, "MAX_BODY_BYTES", 2**20)
    at_the_limit = line("b").rstrip().ljust(2**20) + b"\r\n"
    content = line("a") + line("x", prompt="x" * 2**25) + at_the_limit + b" " + at_the_limit + line("c")
    tracemalloc.start()
    try:
        assert list(survey(content)) == ["a", "b", "c"]
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
    errors = [(result["error"]["line"], result["error"]["code"]) for result in read_results(output)]
    assert errors == [(2, "request_too_large"), (4, "request_too_large")]


def test_an_output_that_was_cut_anywhere_keeps_its_whole_results(survey, output):
    first, second = answer(line("a")), answer(line("c"))
    for size in [*range(20), len(second) // 2, len(second) - 2]:
        for zeros in (b"", bytes(9)):
            output.write_bytes(first + second[:size] + zeros)
            assert (list(survey(CLEAN)), output.read_bytes()) == (["b", "c"], first)
    output.write_bytes(first + second[:-1])
    assert (list(survey(CLEAN)), output.read_bytes()) == (["b"], first + second)
    output.write_bytes(first[:30])
    assert (list(survey(CLEAN)), output.read_bytes()) == (["a", "b", "c"], b"")


@pytest.mark.parametrize(
    "content",
    [
        b"notes",
        b"notes\n",
        b'{"a": 1}',
        bytes(100),
        CLEAN,
        answer(line("a")) + b"notes",
        answer(line("other")),
    ],
)
def test_an_unrelated_output_is_refused_and_left_as_it_was(survey, output, content):
    output.write_bytes(content)
    with pytest.raises(BatchFileError, match="choose another --output"):
        survey(CLEAN)
    assert output.read_bytes() == content


def test_an_edited_input_keeps_its_answers_and_loses_the_errors_that_no_longer_hold(survey, output, tmp_path):
    output.symlink_to(tmp_path / "real")
    survey(line("a") + b"oops\n" + line("b", "/chat") + b"still bad\n" + line("c") + line("removed"))
    kept = answer(line("a")) + answer(line("removed"))
    with output.open("ab") as file:
        file.write(kept + recipient(line("c")).failure(GenerationError("not finite")) + b"\n")
    output.chmod(0o640)
    resaved = json.dumps(json.loads(line("a")), sort_keys=True, separators=(",", ":")).encode() + b"\r\n"
    edited = line("new") + resaved + line("mended") + line("b") + b"still bad\n" + line("c")
    assert list(survey(edited)) == ["new", "mended", "b", "c"]
    assert output.read_bytes().startswith(kept)
    assert [result["error"]["line"] for result in read_results(output)[2:]] == [5]
    assert (output.is_symlink(), output.stat().st_mode & 0o777) == (True, 0o640)
    assert sorted(os.listdir(tmp_path)) == ["input.jsonl", "output.jsonl", "real"]


def test_an_answer_is_never_passed_off_as_that_of_an_edited_request(survey, output):
    output.write_bytes(before := answer(line("c")) + answer(line("a")))
    with pytest.raises(BatchFileError, match=r"line 1 of .* has changed since .* 'a' .* delete line 2 of"):
        survey(line("a", prompt="something else") + line("c"))
    assert output.read_bytes() == before


@pytest.mark.parametrize("requests", [CLEAN, line("a")], ids=["half done", "all done"])
def test_another_models_answers_are_never_passed_off_as_this_ones(survey, output, requests):
    output.write_bytes(before := answer(line("a"), model="large") + answer(line("c"))[:30])
    with pytest.raises(BatchFileError, match=r"model 'large', .* is 'tiny': .* --served-model-name 'large'"):
        survey(requests)
    assert output.read_bytes() == before


def test_results_from_openai_itself_count_by_their_custom_id(survey, output):
    result = {
        "id": "batch_req_" + "0" * 32,
        "custom_id": "a",
        "response": {"status_code": 200},
        "error": None,
    }
    output.write_text(json.dumps(result) + "\r\n", encoding="utf-8-sig")
    assert list(survey(CLEAN)) == ["b", "c"]


def test_an_output_stays_locked_when_it_is_rewritten(output):
    output.write_bytes(answer(line("a")) + answer(line("b")))
    with closing(OutputFile(output)) as first:
        first.repair(without={1})
        with pytest.raises(BatchFileError, match="another run is writing"):
            OutputFile(output)
    assert output.read_bytes() == answer(line("b"))


def test_a_full_disk_leaves_only_whole_results(output):
    output.write_bytes(before := answer(line("a")))
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    with closing(OutputFile(output)) as file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 50, usual[1]))
        try:
            with pytest.raises(BatchFileError, match=r"cannot write .*output.jsonl: File too large"):
                file.append(answer(line("b")))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert output.read_bytes() == before


def test_an_input_that_changes_during_a_run_stops_it(tmp_path):
    (path := tmp_path / "input.jsonl").write_bytes(line("a"))
    with open_input(path) as source:
        place = input_file.Place.of(next(source.lines()), parse_request(line("a")))
        path.write_bytes(line("b"))
        with pytest.raises(BatchFileError, match="was changed during the run"):
            source.read(place)


def test_a_pipe_is_refused_without_waiting_for_it(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(BatchFileError, match="must be an ordinary file"), open_input(pipe):
        pass


def test_progress_without_a_terminal_is_a_line_now_and_then(monkeypatch, caplog):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=iter(range(0, 99, 6)).__next__))
    with (
        caplog.at_level(logging.INFO, "trunkline"),
        Progress(shows_bar=False).stage("Answering", 5, "lines") as reach,
    ):
        for completed in range(1, 5):
            reach(completed)
    assert caplog.messages == [
        "Answering: 2 of 5 lines, about 0:00:18 left",
        "Answering: 4 of 5 lines, about 0:00:06 left",
    ]
