import json

from tests.server.support import fresh_tokens


def test_the_multi_turn_benchmarks_requests_get_what_it_reads(server):
    def turn(history):
        body = {
            "input_ids": history,
            "sampling_params": {"temperature": 0.0, "max_new_tokens": 4, "ignore_eos": True},
            **{"stream": True, "lora_path": "", "return_logprob": False, "logprob_start_len": -1},
        }
        *lines, done = [line for line in server.http.post("/generate", json=body).text.split("\n") if line]
        assert done == "data: [DONE]"
        return json.loads(lines[-1].removeprefix("data: "))

    history = fresh_tokens(50)
    first = turn(history)
    assert first["meta_info"]["finish_reason"] == {"type": "length"}
    assert len(first["output_ids"]) == 4
    assert first["text"] == server.complete(history, max_tokens=4, ignore_eos=True)["choices"][0]["text"]
    second = turn(history + first["output_ids"] + fresh_tokens(10))["meta_info"]
    assert second["prompt_tokens"] == 64
    assert second["cached_tokens"] == second["cached_tokens_details"]["device"] >= 53


def test_a_list_of_texts_gets_a_list_of_replies(server):
    sampling = {"max_new_tokens": 2}
    replies = server.post("/generate", text=["a", "bcd"], sampling_params=sampling)
    assert [reply["meta_info"]["prompt_tokens"] for reply in replies] == [2, 4]
    error = server.post("/generate", text="a", sampling_params={"stop_regex": "a+"}, status=400)["error"]
    assert error["param"] == "sampling_params.stop_regex"


def test_server_info_gives_the_engines_sizes(server):
    info = server.http.get("/server_info").json()
    assert (info["max_total_num_tokens"], info["dtype"], info["served_model_name"]) == (
        2048,
        "float32",
        "tiny",
    )
    assert info["page_size"] >= 1
