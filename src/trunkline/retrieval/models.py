"""Computes a slice's embeddings or relevance scores."""

import base64
import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding

from trunkline.retrieval.messages import (
    Failure,
    InputType,
    Item,
    Outcome,
    Output,
    RetrievalInfo,
    Task,
    TooLong,
)

logger = logging.getLogger(__name__)

_MAX_TOKENS = 2**17  # for a model that states no limit
# Tokenizing takes hundreds of times a text's size in memory, so no more is read than could ever fit.
_MAX_CHARACTERS_PER_TOKEN = 64
_PROMPT_NAMES = {"query": ["query"], "document": ["document", "passage", "corpus"]}
_UNTRUNCATED = {"text": {"truncation": False}}


class RetrievalModel(ABC):
    def __init__(self, pipeline: Any, dimensions: int | None) -> None:
        self._pipeline = pipeline
        stated = min(pipeline.max_seq_length or _MAX_TOKENS, _MAX_TOKENS)
        # Other settings of a model can make the library cut a text sooner.
        kept = pipeline.preprocess([self._input(Item(Task(query="a"), "a " * stated))])["input_ids"].numel()
        self.info = RetrievalInfo(min(stated, kept), dimensions)

    def run(self, items: list[Item]) -> list[Outcome]:
        """An item that fails takes no other with it."""
        try:
            return self._run_together(items)
        except Exception as error:  # the libraries raise errors of every type
            if len(items) > 1:
                return [outcome for item in items for outcome in self.run([item])]
            logger.error("the model failed on a text: %s", type(error).__name__)  # its message may quote that
            return [Failure(f"the model failed: {error}")]

    def _run_together(self, whole_items: list[Item]) -> list[Outcome]:
        limit = self.info.max_tokens
        items = list(map(self._shortened, whole_items))
        counts = list(map(self._count_tokens, items))
        is_cut = [
            whole != item or count > limit
            for whole, item, count in zip(whole_items, items, counts, strict=True)
        ]
        outcomes: dict[int, Outcome] = {}
        batches: dict[InputType | None, list[int]] = defaultdict(list)
        for index, (whole, item) in enumerate(zip(whole_items, items, strict=True)):
            if item.task.truncate or not is_cut[index]:
                batches[item.task.input_type].append(index)
            else:
                outcomes[index] = TooLong(
                    f"{counts[index]} tokens" if whole == item else f"{len(whole.text)} characters"
                )
        for input_type, indices in batches.items():
            rows = self._forward([self._input(items[index]) for index in indices], input_type).cpu().float()
            if not rows.isfinite().all():
                raise ValueError("its output is not a number")
            for index, row in zip(indices, rows, strict=True):
                outcomes[index] = self._output(
                    row, items[index].task, min(counts[index], limit), is_cut[index]
                )
        return [outcomes[index] for index in range(len(items))]

    def _shortened(self, item: Item) -> Item:
        text = item.text[: _MAX_CHARACTERS_PER_TOKEN * self.info.max_tokens]
        if (kept := item.task.max_document_tokens) is not None:
            tokens = self._pipeline.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
            if len(spans := tokens["offset_mapping"]) > kept:
                text = text[: spans[kept - 1][1]]
        return replace(item, text=text)

    def _count_tokens(self, item: Item) -> int:
        """With the model's prompt, template and special tokens. The library itself truncates in silence."""
        options = self._options(item.task.input_type)
        features = self._pipeline.preprocess([self._input(item)], processing_kwargs=_UNTRUNCATED, **options)
        return int(features["input_ids"].numel())

    def _options(self, input_type: InputType | None) -> dict[str, Any]:
        prompts = self._pipeline.prompts
        if input_type is None:
            return {"prompt": prompts.get(self._pipeline.default_prompt_name)}
        prompt = next(filter(None, map(prompts.get, _PROMPT_NAMES[input_type])), "")
        return {"prompt": prompt, "task": input_type}

    @abstractmethod
    def _input(self, item: Item) -> Any: ...

    @abstractmethod
    def _forward(self, inputs: list[Any], input_type: InputType | None) -> torch.Tensor: ...

    @abstractmethod
    def _output(self, row: torch.Tensor, task: Task, tokens: int, truncated: bool) -> Output: ...


class Embedder(RetrievalModel):
    def __init__(self, pipeline: SentenceTransformer) -> None:
        if isinstance(pipeline[0], StaticEmbedding):  # it has no context, and heeds no call's options
            pipeline[0].tokenizer.no_truncation()
        super().__init__(pipeline, len(pipeline.encode("A first text.", show_progress_bar=False)))

    def _input(self, item: Item) -> str:
        return item.text

    def _forward(self, inputs: list[Any], input_type: InputType | None) -> torch.Tensor:
        rows: torch.Tensor = self._pipeline.encode(
            inputs,
            batch_size=len(inputs),
            convert_to_tensor=True,
            show_progress_bar=False,
            **self._options(input_type),
        )
        return rows

    def _output(self, row: torch.Tensor, task: Task, tokens: int, truncated: bool) -> Output:
        if task.dimensions is not None and task.dimensions < len(row):
            row = torch.nn.functional.normalize(row[: task.dimensions], dim=0) * row.norm()
        if task.normalize:
            row = torch.nn.functional.normalize(row, dim=0)
        if task.base64:
            encoded = b'"%b"' % base64.b64encode(row.numpy().astype("<f4").tobytes())
        else:
            encoded = b"[%b]" % b",".join(b"%.9g" % each for each in row.tolist())  # all that float32 holds
        return Output(tokens, truncated, embedding=encoded)


class Reranker(RetrievalModel):
    def __init__(self, pipeline: CrossEncoder) -> None:
        super().__init__(pipeline, None)
        self._forward([("A first query.", "A first text.")], None)

    def _input(self, item: Item) -> tuple[str | None, str]:
        return item.task.query, item.text

    def _forward(self, inputs: list[Any], input_type: InputType | None) -> torch.Tensor:
        logits: torch.Tensor = self._pipeline.predict(
            inputs, batch_size=len(inputs), convert_to_tensor=True, show_progress_bar=False
        )
        return logits

    def _output(self, row: torch.Tensor, task: Task, tokens: int, truncated: bool) -> Output:
        return Output(tokens, truncated, score=float(row.double().sigmoid()))  # float32 would make ties
