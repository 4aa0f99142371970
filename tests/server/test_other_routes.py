import pytest

ADVICE = {
    "/completion": "llama.cpp's, and Trunkline does not have it: use POST /v1/completions",
    "/props": "GET /server_info",
    "/slots/0": "POST /v1/prefixes",
    "/infill": "POST /v1/completions",
    "/embedding": "POST /v1/embeddings",
    "/v1/reranking": "POST /v1/rerank",
    "/models/load": "--extra-model",
    "/api/chat": "Ollama's, and Trunkline does not have it: use POST /v1/chat/completions",
    "/v1/api/tags": "GET /v1/models",
    "/reset_prefix_cache": "POST /flush_cache",
    "/v1/batches": "trunkline batch",
    "/v1/messages/batches": "trunkline batch",
    "/v1/responses/resp_1": "send the whole conversation",
    "/chat/completions": "use /v1/chat/completions. An OpenAI client's base URL",
    "/responses/input_tokens": "use /v1/responses/input_tokens",
    "/models": "use /v1/models",
    "/v1/v1/messages": "use /v1/messages. An Anthropic client's base URL",
    "/v1//chat/completions": "use /v1/chat/completions",
    "/v1/chat/completions/chat/completions": "use /v1/chat/completions",
    "/api/v0/chat/completions": "use /v1/chat/completions",
    "/v1/tokenize": "use /tokenize",
    "/v1/": "this is the base URL",
    "/nothing": "/openapi.json",
}


@pytest.mark.parametrize("path", ADVICE)
def test_a_404_says_what_to_use(shared_server, path):
    for method in ("GET", "POST"):
        response = shared_server.http.request(method, path)
        assert response.status_code == 404
        assert ADVICE[path] in response.json()["error"]["message"]


def test_a_routes_own_404_keeps_its_message(shared_server):
    assert "no pin named 'props'" in shared_server.http.delete("/v1/prefixes/props").text
