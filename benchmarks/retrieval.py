"""Embeddings' accuracy, and their cost to a stream: `python -m benchmarks.retrieval MODEL`."""

import json
import random
import time
from collections.abc import Callable
from statistics import median
from threading import Event
from typing import Any

import httpx
import numpy as np
import typer

from benchmarks.local_server import started
from trunkline.background import in_background
from trunkline.bench.texts import CHATS

_WORDS = " ".join(CHATS).split()
_PASSAGE_WORDS = 100
_BULK_REQUEST_TEXTS = 64
_Figures = dict[str, float]


def accuracy(http: httpx.Client, embedder: str, reranker: str) -> _Figures:
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from torch.nn import Sigmoid

    texts = [*CHATS, "", "Grüße aus 東京 🙂", *(_passage(words) for words in range(1, 600, 12))]
    reply = _post(http, "/v1/embeddings", input=texts, truncation="auto")
    ours = np.array([each["embedding"] for each in reply["data"]])
    theirs = SentenceTransformer(embedder).encode(texts, normalize_embeddings=True)
    cosines = (ours * theirs).sum(axis=1) / np.linalg.norm(ours, axis=1)
    results = _post(http, "/v1/rerank", query=CHATS[0], documents=texts, truncation="auto")["results"]
    scores = CrossEncoder(reranker).predict([(CHATS[0], text) for text in texts], activation_fn=Sigmoid())
    errors = [abs(each["relevance_score"] - float(scores[each["index"]])) for each in results]
    return {"texts": len(texts), "lowest_cosine": float(cosines.min()), "largest_score_error": max(errors)}


def stream_gaps(http: httpx.Client, tokens: int) -> _Figures:
    body = {"prompt": CHATS[5], "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    with http.stream("POST", "/v1/completions", json=body) as response:
        times = [time.perf_counter() for line in response.raise_for_status().iter_lines() if '"text"' in line]
    gaps = 1000 * np.diff(times)
    return {
        "tokens_per_second": (tokens - 1) / (times[-1] - times[0]),
        "median_gap_ms": float(np.median(gaps)),
        "p99_gap_ms": float(np.percentile(gaps, 99)),
        "worst_gap_ms": float(gaps.max()),
    }


def query_waits(http: httpx.Client) -> _Figures:
    waits = []
    for query in CHATS:
        sent_at = time.perf_counter()
        _post(http, "/v1/embeddings", input=query)
        waits.append(1000 * (time.perf_counter() - sent_at))
    return {"median_query_ms": median(waits), "worst_query_ms": max(waits)}


def during_bulk_job(http: httpx.Client, measure: Callable[[], _Figures]) -> _Figures:
    """Adds the rate of a job that embeds passages for as long as `measure` takes."""
    texts = [_passage(_PASSAGE_WORDS, seed) for seed in range(_BULK_REQUEST_TEXTS)]
    stop = Event()

    def embed_until_stopped() -> list[float]:
        answered_at = [time.perf_counter()]
        while not stop.is_set():
            _post(http, "/v1/embeddings", input=texts)
            answered_at.append(time.perf_counter())
        return answered_at

    job = in_background(embed_until_stopped)
    figures = measure()
    stopped_at = time.perf_counter()
    stop.set()
    answered_at = job.result()
    requests = np.interp(stopped_at, answered_at, range(len(answered_at)))
    return figures | {"bulk_texts_per_second": float(requests) * len(texts) / (stopped_at - answered_at[0])}


def _passage(words: int, seed: int = 0) -> str:
    return " ".join(random.Random(seed).choices(_WORDS, k=words))


def _post(http: httpx.Client, path: str, **body: Any) -> Any:
    return http.post(path, json=body).raise_for_status().json()


def main(
    model: str,
    embedder: str = "sentence-transformers/all-MiniLM-L6-v2",
    reranker: str = "cross-encoder/ms-marco-MiniLM-L6-v2",
    tokens: int = 1024,
    idle_seconds: float = 10,
) -> None:
    """Print the agreement with sentence-transformers, and waits with and without a bulk job."""
    flags = [
        "--extra-model",
        f"embed={embedder}",
        "--extra-model",
        f"rerank={reranker}",
        "--log-level",
        "warning",
    ]
    with (
        started(model, "--cache-tokens", "4096", *flags) as (_, url),
        httpx.Client(base_url=url, timeout=None, trust_env=False) as http,
    ):
        report = {"accuracy": accuracy(http, embedder, reranker)}  # which also loads both models
        stream_gaps(http, 8)

        def idle() -> _Figures:
            time.sleep(idle_seconds)
            return {}

        report["stream_alone"] = stream_gaps(http, tokens)
        report["queries_alone"] = query_waits(http)
        report["bulk_job_alone"] = during_bulk_job(http, idle)
        report["stream_beside_bulk_job"] = during_bulk_job(http, lambda: stream_gaps(http, tokens))
        report["queries_beside_bulk_job"] = during_bulk_job(http, lambda: query_waits(http))
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    typer.run(main)
