"""Runs a workload several times on one server or two, and sums the runs up."""

import secrets
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

from trunkline.bench.client import Server
from trunkline.bench.prompts import PromptSource

Progress: TypeAlias = Callable[[str], None]

_ASSUMED_VOCAB_SIZE = 32_000  # for a server that does not say: hardly any model has fewer
_WARM_UP_PROMPT_TOKENS = 512


def silent(message: str) -> None:
    """A `Progress` that shows nothing."""


class Figure(NamedTuple):
    key: str
    label: str
    value: float | None  # None where the server's replies do not tell
    better: Literal["higher", "lower"] | None = None  # None gets no ratio


class Result(Protocol):
    def figures(self) -> list[Figure]: ...


ResultT = TypeVar("ResultT", bound=Result, covariant=True)


class Workload(Protocol[ResultT]):
    def typical_request(self) -> tuple[int, int]:
        """Prompt and output tokens that the server must have room for anyway. The warm-up is no larger."""

    def run(self, server: Server, prompts: PromptSource, progress: Progress = silent) -> ResultT: ...


@dataclass(frozen=True, slots=True)
class Spread:
    median: float
    min: float
    max: float


@dataclass(frozen=True)
class Measured(Generic[ResultT]):
    url: str
    model: str
    runs: Sequence[ResultT]

    def spreads(self) -> dict[str, Spread | None]:
        spreads = {}
        for figures in zip(*(run.figures() for run in self.runs), strict=True):
            values = [figure.value for figure in figures if figure.value is not None]
            spread = Spread(statistics.median(values), min(values), max(values)) if values else None
            spreads[figures[0].key] = spread
        return spreads


@dataclass(frozen=True)
class Comparison(Generic[ResultT]):
    seed: int
    servers: Sequence[Measured[ResultT]]

    def ratios(self) -> dict[str, float]:
        """Between the medians of two servers: how many times better the first is."""
        if len(self.servers) != 2:
            return {}
        first, second = (server.spreads() for server in self.servers)
        ratios = {}
        for key, _, _, better in self.servers[0].runs[0].figures():
            over, under = (first[key], second[key]) if better == "higher" else (second[key], first[key])
            if better and over and under and under.median:
                ratios[key] = over.median / under.median
        return ratios


def compare(
    workload: Workload[ResultT],
    servers: Sequence[Server],
    *,
    repeats: int = 1,
    seed: int | None = None,
    vocab_size: int | None = None,
    progress: Progress = silent,
) -> Comparison[ResultT]:
    """Every run has prompts of its own, and without a seed so has every call."""
    seed = secrets.randbits(32) if seed is None else seed
    known_sizes = [server.vocab_size for server in servers if server.vocab_size]
    prompts = PromptSource(vocab_size or min(known_sizes, default=_ASSUMED_VOCAB_SIZE), seed)
    prompt_tokens, output_tokens = workload.typical_request()
    for server in servers:
        progress(f"warming up {server.url}")
        server.complete(prompts.draw(min(prompt_tokens, _WARM_UP_PROMPT_TOKENS)), min(output_tokens, 16))
    turns: list[tuple[Server, list[ResultT]]] = [(server, []) for server in servers]
    for repeat in range(repeats):
        # A, B, B, A: a machine that drifts then favours neither.
        for server, runs in reversed(turns) if repeat % 2 else turns:
            progress(f"run {repeat + 1} of {repeats} on {server.url}")
            runs.append(workload.run(server, prompts, progress))
    return Comparison(seed, [Measured(server.url, server.model, runs) for server, runs in turns])
