"""Says what to use in place of a path that is some other server's, or that has the wrong base URL."""

import re
from collections.abc import Callable

_CHAT, _COMPLETE = "use POST /v1/chat/completions", "use POST /v1/completions"
_EMBED, _RERANK = "use POST /v1/embeddings", "use POST /v1/rerank"
_INFO = "use GET /server_info, or GET /v1/models"
_NAME_MODELS = "name models at start-up, as MODEL or with --extra-model; each loads when a request names it"
_OLLAMA_CLIENT = "set the client to its OpenAI-compatible mode, with a base URL that ends in /v1"
_MERGE = "adapters are not applied, so merge one into its model first"
_PINS = "prompts are cached by themselves; POST /v1/prefixes keeps one, and --disk-cache outlasts a restart"

# Patterns of paths, without any /v1 before them.
_ADVICE_BY_OWNER = {
    "llama.cpp's": {
        "/completion": _COMPLETE,
        "/infill": f"{_COMPLETE}, with the model's fill-in-the-middle tokens in the prompt",
        "/embedding": _EMBED,
        "/reranking": _RERANK,
        "/props": _INFO,
        "/slots(/.*)?": f"there are no slots. GET /metrics shows the load, and {_PINS}",
        "/apply-template": "POST the chat to /tokenize, and its tokens to /detokenize",
        "/chat/completions/input_tokens": "POST the chat to /tokenize",
        "/lora-adapters": _MERGE,
        "/models/(load|unload)": _NAME_MODELS,
    },
    "Ollama's": {
        "/api/chat": f"{_CHAT}, or {_OLLAMA_CLIENT}",
        "/api/generate": f"{_COMPLETE} or /v1/chat/completions, or {_OLLAMA_CLIENT}",
        "/api/(embed|embeddings)": f"{_EMBED}, or {_OLLAMA_CLIENT}",
        "/api/(tags|ps|show)": f"use GET /v1/models, or {_OLLAMA_CLIENT}",
        "/api/version": f"use GET /server_info, or {_OLLAMA_CLIENT}",
        "/api/(pull|push|create|copy|delete|blobs/.*)": _NAME_MODELS,
    },
    "vLLM's": {
        "/(version|tokenizer_info)": _INFO,
        "/ping": "use GET /health",
        "/load": "use GET /metrics",
        "/invocations": _CHAT,
        "/(pooling|v2/embed)": _EMBED,
        "/(score|classify|v2/rerank)": _RERANK,
        "/reset_prefix_cache": "use POST /flush_cache",
        "/(load|unload)_lora_adapter": _MERGE,
        "/(sleep|wake_up|is_sleeping)": "--max-loaded-models has idle models unloaded",
    },
    "SGLang's": {
        "/(get_server_info|get_model_info|model_info)": _INFO,
        "/health_generate": "use GET /health",
        "/encode": _EMBED,
    },
    "OpenAI's": {
        "/(batches|files|uploads)(/.*)?": "run `trunkline batch MODEL --input FILE --output FILE`",
        "/(responses/.+|conversations.*|chat/completions/chatcmpl.*)": (
            "no reply is stored, so send the whole conversation each time; its earlier turns are cached"
        ),
        "/(assistants|threads)(/.*)?": "use POST /v1/responses",
        "/vector_stores(/.*)?": f"{_EMBED} with a store of your own, or pin documents with POST /v1/prefixes",
        "/(audio|images|videos|realtime)(/.*)?": "Trunkline reads and writes only text",
        "/moderations": f"serve a guard model, and {_CHAT}",
        "/fine_tuning(/.*)?": "train the model elsewhere, and serve its folder",
    },
    "Anthropic's": {
        "/messages/batches(/.*)?": "run `trunkline batch MODEL --input FILE --output FILE`",
        "/complete": "use POST /v1/messages",
    },
}
_MAX_SEGMENTS = 4  # in a route of ours


def describe_unknown_path(path: str, is_route: Callable[[str], bool]) -> str:
    bare = re.sub(r"^(/+v1(?=/|$))*/*", "/", path).rstrip("/")
    if not bare:
        return "this is the base URL, and a client adds a route to it, such as /chat/completions"
    if is_route(f"/v1{bare}") and not bare.startswith("/models/"):  # any name would match that
        return _wrong_base_url(f"/v1{bare}")
    for owner, advice_by_pattern in _ADVICE_BY_OWNER.items():
        for pattern, advice in advice_by_pattern.items():
            if re.fullmatch(pattern, bare):
                return f"this route is {owner}, and Trunkline does not have it: {advice}"
    segments = bare.split("/")[1:][-_MAX_SEGMENTS:]
    endings = ["/" + "/".join(segments[start:]) for start in range(len(segments))]
    if meant := next(filter(is_route, (base + ending for ending in endings for base in ("/v1", ""))), None):
        return _wrong_base_url(meant)
    return "there is no such route: GET /openapi.json lists those that there are"


def _wrong_base_url(meant: str) -> str:
    if meant.startswith("/v1/messages"):
        return f"there is no such route: use {meant}. An Anthropic client's base URL has no /v1"
    if meant.startswith("/v1/"):
        return f"there is no such route: use {meant}. An OpenAI client's base URL is http://HOST:PORT/v1"
    return f"there is no such route: use {meant}"
