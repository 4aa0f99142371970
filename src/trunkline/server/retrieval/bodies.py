"""The bodies of embedding and rerank requests, and the shapes of their replies."""

from collections.abc import Mapping
from typing import Any

from trunkline.errors import RequestError
from trunkline.frontend import fields as ft
from trunkline.retrieval.messages import Task

MAX_TEXTS = 2048  # OpenAI's limit
_MAX_QUERY_CHARACTERS = 2**17  # it is read again with each document
_INPUT_TYPES = {
    **dict.fromkeys(["query", "search_query"], "query"),
    **dict.fromkeys(["document", "search_document", "passage"], "document"),
}
_TEXTS = ft.string_or(ft.TEXT, ft.list_of(ft.TEXT, 1, MAX_TEXTS))
_NORMALIZE_FIELDS = ("normalize", "normalized")  # vLLM's and Jina's
_TRUNCATION_FIELDS = {
    "truncation": ft.string_or(ft.converted(ft.one_of("auto", "disabled"), "auto".__eq__), ft.BOOLEAN),
    "truncate": ft.BOOLEAN,
    "truncate_prompt_tokens": ft.satisfying(
        lambda value: value == -1, "-1, for the model's context", enum=[-1]
    ),
}


def _check_input(value: Any, name: str) -> list[str]:
    """Ids do not say whose they are. LangChain's are tiktoken's, and would embed as other words."""
    if isinstance(value, list) and value and isinstance(value[0], int | list):
        raise RequestError(
            f"{name} must be text, not token ids, which may be another tokenizer's. "
            "In LangChain, pass check_embedding_ctx_length=False to OpenAIEmbeddings.",
            name,
        )
    texts = _TEXTS.check(value, name)
    return [texts] if isinstance(texts, str) else list(texts)


EMBEDDINGS_BODY = ft.record(
    {
        "model": ft.STRING,
        "input": ft.FieldType(_check_input, _TEXTS.schema),
        "encoding_format": ft.one_of("float", "base64"),
        "dimensions": ft.integer(1),
        **dict.fromkeys(_NORMALIZE_FIELDS, ft.satisfying(lambda value: value is True, "true", enum=[True])),
        "input_type": ft.converted(ft.one_of(*_INPUT_TYPES), _INPUT_TYPES.get),
        **_TRUNCATION_FIELDS,
        # Other servers' fields that would change the vectors or their encoding.
        **dict.fromkeys(["instruction", "prompt_name", "task"], ft.unsupported("")),
        **dict.fromkeys(
            ["embed_dtype", "embedding_type", "output_dtype"], ft.unsupported("float", "float32")
        ),
        **dict.fromkeys(["output_dimension", "embd_normalize"], ft.unsupported()),
        **dict.fromkeys(["add_special_tokens", "use_activation"], ft.unsupported(True)),
        "late_chunking": ft.unsupported(False),
    },
    required=["input"],
)
_DOCUMENT = ft.converted(ft.record({"text": ft.TEXT}, required=["text"]), lambda fields: fields["text"])
RERANK_BODY = ft.record(
    {
        "model": ft.STRING,
        "query": ft.string(1, _MAX_QUERY_CHARACTERS),
        "documents": ft.list_of(ft.string_or(ft.TEXT, _DOCUMENT), 1, MAX_TEXTS),
        "top_n": ft.integer(0),  # 0 is vLLM's way to ask for all
        "top_k": ft.integer(0),  # Voyage's name for it
        "return_documents": ft.BOOLEAN,
        "max_tokens_per_doc": ft.integer(1),
        **_TRUNCATION_FIELDS,
        "rank_fields": ft.unsupported([], ["text"]),
        "max_chunks_per_doc": ft.unsupported(1),
        "instruction": ft.unsupported(""),
        "raw_scores": ft.unsupported(False),
        "use_activation": ft.unsupported(True),
    },
    required=["query", "documents"],
)

_USAGE = ft.reply(prompt_tokens=ft.INTEGER, total_tokens=ft.INTEGER)
_EMBEDDING = ft.reply(
    ["truncated"],
    object=ft.one_of("embedding"),
    index=ft.INTEGER,
    embedding=ft.any_of(ft.list_of(ft.NUMBER), ft.STRING),
    truncated=ft.BOOLEAN,
)
EMBEDDINGS = ft.reply(object=ft.one_of("list"), model=ft.STRING, usage=_USAGE, data=ft.list_of(_EMBEDDING))
_RESULT = ft.reply(
    ["document", "truncated"],
    index=ft.INTEGER,
    relevance_score=ft.NUMBER,
    document=ft.reply(text=ft.STRING),
    truncated=ft.BOOLEAN,
)
RANKING = ft.reply(model=ft.STRING, usage=_USAGE, results=ft.list_of(_RESULT))


def read_task(fields: Mapping[str, Any], truncates_by_default: bool) -> Task:
    """`fields` are those of either body, once checked."""
    # To limit a document's tokens is to allow its truncation.
    wishes = [bool(fields[name]) for name in (*_TRUNCATION_FIELDS, "max_tokens_per_doc") if name in fields]
    if len(set(wishes)) > 1:
        raise RequestError("the request both asks for truncation and forbids it", "truncation")
    return Task(
        truncate=wishes[0] if wishes else truncates_by_default,
        query=fields.get("query"),
        max_document_tokens=fields.get("max_tokens_per_doc"),
        input_type=fields.get("input_type"),
        dimensions=fields.get("dimensions"),
        normalize=any(name in fields for name in _NORMALIZE_FIELDS),
        base64=fields.get("encoding_format") == "base64",
    )
