import asyncio
import inspect
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import numpy as np
import psutil
import pytest
from tokenizers import Tokenizer

from tests.llm.support import ENDLESS, FLAGS, is_idle, running
from tests.server.support import fresh_tokens, wait_until
from tests.tiny import Oracle
from trunkline import LLM, AsyncLLM, EngineError, RequestError, StartupError
from trunkline.settings import Settings


def test_arguments_mirror_every_flag_that_is_not_about_http():
    names = set(inspect.signature(LLM).parameters)
    assert names == set(inspect.signature(AsyncLLM).parameters) < {field.name for field in fields(Settings)}
    assert names >= {"model", "config", "cache_size", "speculate", "revision"}
    assert names.isdisjoint({"host", "port", "api_key", "max_queue", "replicas", "allowed_origins"})
    assert "draft_topk: Branches at each step" in LLM.__doc__
    with pytest.raises(TypeError, match="api_key"):
        LLM("model", api_key="key")


def test_a_config_file_gives_the_model_and_what_is_not_about_http(model, tmp_path):
    path = tmp_path / "trunkline.toml"
    keys = "cache-tokens = 512\ntruncation = 'auto'\nthreads = 2\napi-key = ['a:one', 'b:two']"
    path.write_text(f"model = '{model}'\n{keys}")
    with LLM(config=path, threads=1, cache_tokens=None) as llm:
        settings = llm._frontend.settings
        assert (llm._frontend.info.cache_tokens, settings.threads, settings.tenants()) == (512, 1, [""])
        chat = [{"role": role, "content": "x" * 200} for role in ("user", "assistant", "user")]
        assert llm.tokenize(chat, max_tokens=1) == llm.chat(chat, max_tokens=1).prompt_token_ids


def test_a_batch_shares_its_prefix_and_matches_transformers(llm, model):
    manual, oracle = fresh_tokens(180), Oracle(model)
    prompts = [[*manual, question] for question in (10, 11, 12)]
    replies = llm.generate(prompts, max_tokens=5, logprobs=0, ignore_eos=True)
    assert [reply.prompt_token_ids for reply in replies] == prompts
    assert sorted(reply.cached_tokens for reply in replies) == [0, 180, 180]
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = oracle.scores(prompt, reply.token_ids)
        assert [score.logprob for score in reply.logprobs] == pytest.approx(expected, abs=1e-3)


def test_one_prompt_gets_one_reply_and_a_list_gets_a_list(llm):
    chat = [{"role": "user", "content": "hi"}]
    reply = llm.chat(chat, max_tokens=9, n=2, seed=1, ignore_eos=True)
    assert reply.token_ids == reply.choices[0].token_ids != reply.choices[1].token_ids
    assert (reply.finish_reason, reply.logprobs) == ("length", None)
    assert llm.generate(reply.prompt_token_ids, max_tokens=9, seed=1, ignore_eos=True).text == reply.text
    assert len(llm.chat([chat, chat], max_tokens=1, chat_template_kwargs={"opening": "So"})) == 2
    assert llm.generate([np.arange(5, 8)], max_tokens=1)[0].prompt_token_ids == [5, 6, 7]
    assert llm.generate([]) == []


def test_pins_outlast_a_flush_until_they_are_removed(llm):
    prompt = fresh_tokens(100)
    assert llm.pin("manual", prompt) == 100
    assert llm.pins() == {"manual": 100}
    with pytest.raises(RequestError, match="budget"):
        llm.pin("large", fresh_tokens(1500))
    llm.flush()
    assert llm.generate([*prompt, 4], max_tokens=1).cache.pinned_tokens == 100
    assert [llm.unpin("manual"), llm.unpin("manual")] == [True, False]
    llm.flush()
    assert llm.generate([*prompt, 4], max_tokens=1).cached_tokens == 0


def test_threads_and_a_running_event_loop_get_their_own_answers(llm):
    def answer(token):
        return llm.generate("x", max_tokens=20, logit_bias={token: 100}).token_ids

    async def notebook_cell():
        return answer(9)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answer, range(10, 18))) == [[token] * 20 for token in range(10, 18)]
    assert asyncio.run(notebook_cell()) == [9] * 20


def test_an_interrupt_ends_the_requests_and_leaves_the_model_usable(llm):
    def interrupt():
        wait_until(lambda: running(llm))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate([5], **ENDLESS)
    signal.signal(signal.SIGUSR1, previous)
    assert is_idle(llm)
    assert len(llm.generate("x", max_tokens=2, ignore_eos=True).token_ids) == 2


def test_bad_arguments_are_named(llm, tmp_path):
    with pytest.raises(TypeError, match="'max_token'"):
        llm.generate("x", max_token=1)
    with pytest.raises(RequestError, match="temperature"):
        llm.generate("x", temperature=-1)
    with pytest.raises(RequestError, match=r"prompts\[1\] must be valid Unicode"):
        llm.generate(["x", "\ud800"])
    with pytest.raises(RequestError, match="messages"):
        llm.chat("hello")
    with pytest.raises(StartupError, match="does not exist"):
        LLM(tmp_path / "nothing")


def test_a_dead_engine_fails_open_and_later_calls(model):
    with LLM(model, **FLAGS) as llm, ThreadPoolExecutor(1) as pool:
        call = pool.submit(llm.generate, "x", **ENDLESS)
        wait_until(lambda: running(llm))
        llm._frontend.engine.process.kill()
        assert isinstance(call.exception(), EngineError)
        with pytest.raises(EngineError, match="killed by signal 9"):
            llm.pins()


def test_a_script_needs_no_web_framework_no_torch_of_its_own_and_no_close(model):
    script = f"""
import sys
sys.modules.update(fastapi=None, pydantic=None, pydantic_core=None, uvicorn=None, starlette=None)
from trunkline import LLM
llm = LLM({str(model)!r}, **{FLAGS})
reply = llm.chat([{{"role": "user", "content": "hi"}}], max_tokens=3, ignore_eos=True)
print(len(reply.token_ids), "torch" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "3 False\n"), result.stderr


@pytest.mark.parametrize("bad", [None, "", [10**6], "x" * 3000], ids=["type", "empty", "token", "length"])
@pytest.mark.parametrize("index", [0, 57])
def test_a_bad_prompt_in_a_list_is_named(llm, bad, index):
    with pytest.raises(RequestError, match=rf"^prompts\[{index}\]"):
        llm.generate(["x"] * index + [bad, "y"])


@pytest.mark.parametrize("bad", [7, "refuse me", "x" * 3000], ids=["check", "template", "length"])
def test_a_bad_chat_in_a_list_is_named(llm, bad):
    with pytest.raises(RequestError, match=r"^chats\[57\]"):
        llm.chat([[{"role": "user", "content": content}] for content in ["hi"] * 57 + [bad, "hi"]])


def test_a_bad_option_is_blamed_on_no_prompt(llm):
    with pytest.raises(RequestError, match=r"^logit_bias"):
        llm.generate(["x", "y"], logit_bias={10**6: 1})


def test_many_open_files_a_forked_child_and_a_killed_parent(model):
    script = f"""
import os, resource, signal, sys
from trunkline import LLM, EngineError
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
files = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
llm = LLM({str(model)!r}, **{FLAGS})
if (child := os.fork()) == 0:
    for call in (lambda: llm.generate("x"), llm.pins, llm.flush):
        try:
            call()
        except EngineError as error:
            print(error, flush=True)
    sys.exit(llm.close())
os.waitpid(child, 0)
reply = llm.generate("x", max_tokens=3, ignore_eos=True)
print(len(reply.token_ids), llm._frontend.engine.process.pid, flush=True)
if os.fork():
    os.kill(os.getpid(), signal.SIGKILL)
sys.stdin.read()
"""
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-c", script], text=True, start_new_session=True, **pipes
    ) as parent:
        try:
            for _ in range(3):
                assert "forked child" in parent.stdout.readline()
            tokens, engine = map(int, parent.stdout.readline().split())
            assert tokens == 3
            wait_until(lambda: has_ended(engine))
        finally:
            os.killpg(parent.pid, signal.SIGKILL)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_tokenize_gives_the_ids_that_a_call_would_use(llm, model):
    tokenizer, chat = (
        Tokenizer.from_file(str(model / "tokenizer.json")),
        [{"role": "user", "content": "héllo"}],
    )
    assert llm.tokenize("héllo") == tokenizer.encode("héllo").ids
    llm.pin("rules", messages=[{"role": "system", "content": "Be brief."}])
    too_long = [{"role": role, "content": "x" * 400} for role in ["user", "assistant"] * 4] + chat
    for messages, options in [
        (chat, {}),
        (chat, {"prefix": "rules", "chat_template_kwargs": {"opening": "So"}}),
        (too_long, {"truncation": "auto"}),
    ]:
        used = llm.chat(messages, max_tokens=1, **options).prompt_token_ids
        assert llm.tokenize(messages, max_tokens=1, **options) == used
    llm.unpin("rules")
    assert len(llm.tokenize(too_long)) > 3200
    ids = llm.tokenize(chat)
    for skips in (False, True):
        assert llm.detokenize(ids, skip_special_tokens=skips) == tokenizer.decode(
            ids, skip_special_tokens=skips
        )
    with pytest.raises(RequestError, match="token id 1000000"):
        llm.detokenize([10**6])


def test_a_chat_with_half_an_emoji_is_answered(llm):
    cut, mended = (llm.chat([{"role": "user", "content": end}], max_tokens=1) for end in ("\ud83d", "\ufffd"))
    assert cut.prompt_token_ids == mended.prompt_token_ids
