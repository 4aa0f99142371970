"""/v1/embeddings and /v1/rerank, against sentence-transformers."""

import select
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import numpy as np
import openai
import psutil
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.retrieval.tiny import DIMENSIONS, MAX_TOKENS, letters, save_embedder, save_reranker
from tests.server.support import Server, wait_until
from tests.server.test_openapi import assert_promised

KEY, OTHER_KEY = "first-key", "second-key"
MAX_QUEUE = 8
TEXTS = [letters(seed % (MAX_TOKENS - 8), seed) for seed in range(100)]
TOO_LONG = letters(MAX_TOKENS - 1)
QUERY = "a b c"


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return save_reranker(tmp_path_factory.mktemp("reranker"))


@pytest.fixture(scope="module")
def encode(embedder):
    return SentenceTransformer(str(embedder)).encode


@pytest.fixture(scope="module")
def score(reranker):
    model = CrossEncoder(str(reranker), activation_fn=torch.nn.Sigmoid())
    return lambda documents: model.predict([(QUERY, document) for document in documents])


@pytest.fixture(scope="module")
def rag(chat_model, embedder, reranker):
    models = ["--extra-model", f"embed={embedder}", "--extra-model", f"rerank={reranker}"]
    limits = ["--cache-tokens", 512, "--max-queue", MAX_QUEUE, "--api-key", KEY, "--api-key", OTHER_KEY]
    with Server(chat_model, *models, *limits) as server:
        server.http.headers["x-api-key"] = KEY
        embed(server, "a")
        (server.embedder,) = set(psutil.Process(server.process.pid).children()) - {server.engine}
        yield server


def embed(server, texts, **body):
    return server.post("/v1/embeddings", input=texts, **body)


def rank(server, documents, path="/v1/rerank", **body):
    return server.post(path, query=QUERY, documents=documents, **body)


def vectors(reply):
    return np.array([each["embedding"] for each in reply["data"]])


def scores(reply):
    return [each["relevance_score"] for each in sorted(reply["results"], key=lambda each: each["index"])]


@contextmanager
def stuck_requests(server, process, path="/v1/embeddings"):
    """Stops a model's process, fills the tenant's queue, and yields the connections that wait in it."""
    process.suspend()
    with ExitStack() as stack:
        connections = {}
        for _ in range(MAX_QUEUE + 1):
            connection = stack.enter_context(closing(HTTPConnection(server.url.removeprefix("http://"))))
            connection.request(
                "POST", path, '{"input": "a", "query": "a", "documents": ["a"]}', {"x-api-key": KEY}
            )
            connections[connection.sock] = connection
        (answered,), _, _ = select.select(connections, [], [], 120)
        assert connections.pop(answered).getresponse().status == 429
        yield connections.values()


@pytest.mark.parametrize("encoding", [openai.omit, "float"])  # the SDK asks for base64 unless told
def test_embeddings_are_those_of_sentence_transformers(rag, encode, encoding):
    with openai.OpenAI(base_url=f"{rag.url}/v1", api_key=KEY, max_retries=0) as client:
        reply = client.embeddings.create(
            model="text-embedding-3-small", input=TEXTS, encoding_format=encoding
        )
    np.testing.assert_allclose([each.embedding for each in reply.data], encode(TEXTS), atol=1e-5)
    assert [each.index for each in reply.data] == list(range(len(TEXTS)))
    assert reply.model == "embed"
    tokens = sum(len(text.split()) + 2 for text in TEXTS)
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == tokens
    wait_until(lambda: f"model=embed prompt_tokens={tokens}" in rag.log())


def test_requests_at_once_each_get_their_own_vectors(rag, encode):
    batches = [TEXTS * 20, *([text] for text in TEXTS[:30])]
    with ThreadPoolExecutor(MAX_QUEUE // 2) as pool:
        replies = list(pool.map(lambda texts: embed(rag, texts), batches))
    expected = dict(zip(TEXTS, encode(TEXTS), strict=True))
    for texts, reply in zip(batches, replies, strict=True):
        np.testing.assert_allclose(vectors(reply), [expected[text] for text in texts], atol=1e-5)


def test_fewer_dimensions_are_the_first_ones_at_unit_length(rag, encode):
    expected = encode([QUERY], truncate_dim=8, normalize_embeddings=True)
    np.testing.assert_allclose(vectors(embed(rag, QUERY, dimensions=8)), expected, atol=1e-5)
    assert (
        f"at most {DIMENSIONS}"
        in embed(rag, QUERY, dimensions=DIMENSIONS + 1, status=400)["error"]["message"]
    )


def test_input_type_chooses_the_models_own_prompt(rag, encode):
    expected = encode([QUERY], prompt_name="query")
    np.testing.assert_allclose(vectors(embed(rag, QUERY, input_type="search_query")), expected, atol=1e-5)


def test_a_text_past_the_context_is_refused_by_its_place(rag):
    assert "truncated" not in embed(rag, TOO_LONG[2:])["data"][0]
    error = embed(rag, ["a", TOO_LONG], status=400)["error"]
    assert error["param"] == "input[1]"
    assert f"is {MAX_TOKENS} tokens, and input[1] has {MAX_TOKENS + 1} tokens" in error["message"]
    assert rank(rag, ["a", TOO_LONG[6:]], status=400)["error"]["param"] == "documents[1]"


@pytest.mark.parametrize("wish", [{"truncation": "auto"}, {"truncate": True}, {"truncate_prompt_tokens": -1}])
def test_a_text_is_truncated_when_asked_and_then_marked(rag, encode, score, wish):
    texts = ["a", TOO_LONG]
    reply = embed(rag, texts, **wish)
    np.testing.assert_allclose(vectors(reply), encode(texts), atol=1e-5)
    assert [each.get("truncated") for each in reply["data"]] == [None, True]
    assert reply["usage"]["prompt_tokens"] == 3 + MAX_TOKENS
    np.testing.assert_allclose(scores(rank(rag, texts, **wish)), score(texts), atol=1e-5)


@pytest.mark.parametrize("ids", [[5, 6], [[5, 6], [7]]])
def test_token_ids_are_refused_with_langchains_setting(rag, ids):
    assert "check_embedding_ctx_length=False" in embed(rag, ids, status=400)["error"]["message"]


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_documents_come_best_first_with_the_cross_encoders_scores(rag, score, path):
    reply = rank(rag, TEXTS, path)
    np.testing.assert_allclose(scores(reply), score(TEXTS), atol=1e-5)
    assert [each["relevance_score"] for each in reply["results"]] == sorted(scores(reply), reverse=True)
    assert reply["results"][0].keys() == {"index", "relevance_score"}


def test_the_top_documents_are_returned_on_request(rag, score):
    documents = [TEXTS[1], *({"text": text} for text in TEXTS[2:9])]
    results = rank(rag, documents, top_n=3, return_documents=True)["results"]
    best = np.argsort(-score(TEXTS[1:9]))[:3]
    assert [(each["index"], each["document"]["text"]) for each in results] == [
        (i, TEXTS[1 + i]) for i in best
    ]
    assert rank(rag, documents, top_k=3, return_documents=True)["results"] == results


def test_max_tokens_per_doc_scores_each_documents_start(rag, score):
    reply = rank(rag, ["d e", TOO_LONG], max_tokens_per_doc=3)
    np.testing.assert_allclose(scores(reply), score(["d e", TOO_LONG[:5]]), atol=1e-5)
    assert [each["index"] for each in reply["results"] if each.get("truncated")] == [1]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/embeddings", {}, "input"),
        ("/v1/embeddings", {"input": []}, "input"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "input"),
        ("/v1/embeddings", {"input": ["a", None]}, "input[1]"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "task": "separation"}, "task"),
        ("/v1/embeddings", {"input": "a", "normalize": False}, "normalize"),
        ("/v1/embeddings", {"input": "a", "output_dimension": 8}, "output_dimension"),
        ("/v1/embeddings", {"input": "a", "truncate": True, "truncation": "disabled"}, "truncation"),
        ("/v1/embeddings", {"input": "a", "model": "rerank"}, "model"),
        ("/v1/rerank", {"documents": ["a"]}, "query"),
        ("/v1/rerank", {"query": "a", "documents": [{"image": "a.png"}]}, "documents[0].text"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "top_n": -2}, "top_n"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "rank_fields": ["title"]}, "rank_fields"),
    ],
)
def test_a_bad_field_is_named(rag, path, body, param):
    assert rag.post(path, status=400, **body)["error"]["param"] == param


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/rerank"])
def test_a_key_is_needed_and_a_server_without_such_a_model_says_how_to_add_one(rag, server, path):
    body = {"input": "a", "query": "a", "documents": ["a"]}
    rag.post(path, key="wrong", status=401, **body)
    assert "--extra-model" in server.http.post(path, json=body).json()["error"]["message"]


def test_replies_are_as_the_spec_describes_them(rag):
    paths = rag.http.get("/openapi.json").json()["paths"]
    body = {"input": ["a", TOO_LONG], "query": "a", "documents": ["a", TOO_LONG]}
    for path in ("/v1/embeddings", "/v1/rerank"):
        for more in (
            {},
            {"truncate": True},
            {"truncate": True, "encoding_format": "base64", "return_documents": True},
        ):
            assert_promised(rag.http.post(path, json=body | more), paths[path]["post"])


def test_a_stuck_model_fills_only_its_tenants_queue_until_the_clients_hang_up(rag):
    with stuck_requests(rag, rag.embedder):
        assert rank(rag, ["a"], key=OTHER_KEY)["results"]
        assert rag.complete("hi")["usage"]["completion_tokens"] == 1
    wait_until(lambda: rag.log().count("status=499") == MAX_QUEUE)
    assert rank(rag, ["a"])["results"]
    rag.embedder.resume()
    assert len(embed(rag, "a")["data"]) == 1


def test_the_model_yields_to_the_engine_and_outlives_ctrl_c(rag):
    assert rag.embedder.nice() > rag.engine.nice()
    rag.embedder.send_signal(signal.SIGINT)
    embed(rag, "a")
    assert rag.embedder.is_running()


def test_a_model_that_dies_fails_its_open_requests_alone(rag):
    """No later test embeds, since it would have to load the model again."""
    with stuck_requests(rag, rag.embedder) as waiting:
        rag.embedder.kill()
        for connection in waiting:
            response = connection.getresponse()
            assert response.status == 503
            assert b"killed by signal 9" in response.read()
    assert rank(rag, ["a"])["results"]
    assert rag.complete("hi")["usage"]["completion_tokens"] == 1


def test_a_stop_answers_the_open_requests(rag):
    """The last test."""
    rank(rag, ["a"])
    (reranker,) = set(psutil.Process(rag.process.pid).children()) - {rag.engine, rag.embedder}
    with stuck_requests(rag, reranker, "/v1/rerank") as waiting:
        rag.process.send_signal(signal.SIGINT)
        for connection in waiting:
            response = connection.getresponse()
            assert response.status == 503
            assert b"shutting down" in response.read()
    assert rag.process.wait(60) == 0
