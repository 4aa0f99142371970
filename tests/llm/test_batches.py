from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from tests.llm.support import ENDLESS, FLAGS, HI, is_idle
from tests.server.support import fresh_tokens, save_tiny_chat_model, wait_until
from trunkline import LLM, EngineError, Reply, RequestError


def test_each_items_options_override_the_shared_ones(llm):
    options = [{"max_tokens": 1}, None, {"logit_bias": {8: 100}, "n": 2}]
    replies = llm.generate(["x"] * 3, options=options, max_tokens=3, logit_bias={7: 100})
    assert [[each.token_ids for each in reply.choices] for reply in replies] == [
        [[7]],
        [[7] * 3],
        [[8] * 3] * 2,
    ]
    plain, opened = llm.chat(
        [HI, HI], options=[{}, {"chat_template_kwargs": {"opening": "So"}}], max_tokens=1
    )
    assert llm.detokenize(opened.prompt_token_ids) == llm.detokenize(plain.prompt_token_ids) + "So"


@pytest.mark.parametrize("held_in", [iter, np.array, lambda texts: dict(enumerate(texts)).values()])
def test_a_generator_or_a_column_of_prompts_is_a_list(llm, held_in):
    first, empty, last = llm.generate(held_in(["a", "", "bc"]), max_tokens=1, return_exceptions=True)
    assert [first.prompt_token_ids, last.prompt_token_ids] == [llm.tokenize("a"), llm.tokenize("bc")]
    assert empty.item == "prompts[1]"


def test_what_is_no_prompt_is_told_what_one_is(llm):
    missing, chat = llm.generate([float("nan"), HI], return_exceptions=True)
    assert str(missing) == "prompts[0] must be text or token ids, not nan"
    assert "messages go to chat" in str(chat)


def test_other_servers_names_are_options_and_override_ours(llm):
    options = [None, {"max_new_tokens": 1}, {"guided_choice": ["a"]}]
    replies = llm.generate(["x"] * 3, options=options, n_predict=3, logit_bias={7: 100})
    assert [reply.token_ids for reply in replies[:2]] == [[7] * 3, [7]]
    assert replies[2].text == "a"


@pytest.mark.parametrize("options", [[{}], {"max_tokens": 1, "n": 1}, "ab"])
def test_options_must_be_a_list_as_long_as_the_prompts(llm, options):
    with pytest.raises(RequestError, match="options must be a list of 2"):
        llm.generate(["x", "y"], options=options, return_exceptions=True)


@pytest.mark.parametrize("own", [{"temperature": -1}, {"logit_bias": {10**6: 1}}, {"prefix": "absent"}, 7])
def test_an_items_own_bad_option_names_it(llm, own):
    with pytest.raises(RequestError, match=r"^prompts\[1\]: "):
        llm.generate(["x", "y"], options=[None, own], **ENDLESS)
    assert is_idle(llm)


def test_a_bad_item_costs_only_itself(llm):
    prompts = [None, 7, "a", "", "x" * 3000, [10**6], "b", "c", "d"]
    options = [None] * 7 + [{"temprature": 1}, {"temperature": -1}]
    results = llm.generate(prompts, options=options, return_exceptions=True, max_tokens=4, temperature=0)
    for index in (2, 6):
        assert results[index].token_ids == llm.generate(prompts[index], max_tokens=4, temperature=0).token_ids
    for index in (0, 1, 3, 4, 5, 8):
        assert isinstance(results[index], RequestError)
        assert results[index].item == f"prompts[{index}]"
        assert str(results[index]).count("prompts[") == 1
    assert isinstance(results[7], TypeError)

    chats = [None, HI[0], [{"role": "user", "content": "refuse me"}], HI]
    *errors, reply = llm.chat(chats, return_exceptions=True, max_tokens=1)
    assert [error.item for error in errors] == ["chats[0]", "chats[1]", "chats[2]"]
    assert isinstance(reply, Reply)
    assert isinstance(llm.generate("", return_exceptions=True), RequestError)


def test_a_bad_shared_option_is_raised_all_the_same(llm):
    with pytest.raises(RequestError, match=r"^tool_choice"):
        llm.chat([HI, HI], tool_choice="maybe", return_exceptions=True)


def test_a_failure_in_the_engine_is_named_and_loses_no_finished_reply(tmp_path):
    weights = load_file(save_tiny_chat_model(tmp_path) / "model.safetensors")
    weights["model.embed_tokens.weight"][9] = float("nan")
    save_file(weights, tmp_path / "model.safetensors")
    with LLM(tmp_path, **FLAGS) as llm, ThreadPoolExecutor(1) as pool:
        with pytest.raises(EngineError, match=r"^prompts\[57\]: .*not finite"):
            llm.generate([[5, 6]] * 57 + [[7, 9], [5, 6]], max_tokens=1)
        assert is_idle(llm)

        options = [{"max_tokens": 1}, None, ENDLESS | {"logit_bias": {9: -100}}]
        call = pool.submit(llm.generate, [[5], [7, 9], [6]], options=options, return_exceptions=True)
        open_requests = llm._frontend.dispatcher._generations
        wait_until(lambda: [list(each.prompt) for each in open_requests.copy().values()] == [[6]])
        llm._frontend.engine.process.kill()
        reply, not_finite, killed = call.result()
        assert len(reply.token_ids) == 1
        assert "not finite" in str(not_finite)
        assert "killed by signal 9" in str(killed)
        for later_call in (llm.pins, lambda: llm.generate(["x"], return_exceptions=True)):
            with pytest.raises(EngineError, match="killed by signal 9"):
                later_call()


def test_progress_goes_to_stderr_and_counts_reuse_and_failures(llm, capsys):
    manual = fresh_tokens(99)
    llm.generate([[*manual, 10], [*manual, 11], ""], max_tokens=1, progress=True, return_exceptions=True)
    shown = capsys.readouterr()
    assert shown.out == ""
    assert "3/3" in shown.err
    assert shown.err.rstrip(" \n").endswith("50% cached, 1 failed]")
    llm.generate(["x", "y"], max_tokens=1)
    assert capsys.readouterr().err == ""
