"""Runs a workload several times on one server or two, and summarizes the runs."""

import secrets
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

from trunkline.bench.client import Server
from trunkline.bench.prompts import PromptSource

Progress: TypeAlias = Callable[[str], None]

_ASSUMED_VOCAB_SIZE = 32_000  # for a server that does not say: hardly any model has fewer
_WARM_UP_PROMPT_TOKENS = 512


def silent(message: str) -> None:
    """A `Progress` that shows nothing."""


def option(default: Any, help: str, **details: Any) -> Any:
    """A workload's field, which is also a flag of its command. `details` go to `typer.Option`."""
    return field(default=default, metadata={"help": help, **details})


class Figure(NamedTuple):
    key: str
    label: str
    value: float | None  # None where the server's replies do not tell
    better: Literal["higher", "lower"] | None = None  # None gets no ratio


class WorkloadResult(Protocol):
    def figures(self) -> list[Figure]: ...


ResultT = TypeVar("ResultT", bound=WorkloadResult, covariant=True)


class Workload(Protocol[ResultT]):
    def typical_request(self) -> tuple[int, int]:
        """The prompt and output lengths of a request that will be sent. The warm-up is no larger."""

    def run(self, server: Server, prompts: PromptSource, progress: Progress = silent) -> ResultT: ...


@dataclass(frozen=True, slots=True)
class Spread:
    median: float
    min: float
    max: float


@dataclass(frozen=True)
class ServerRuns(Generic[ResultT]):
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
    servers: Sequence[ServerRuns[ResultT]]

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
    """Each run gets new prompts. Without a seed, so does each call."""
    seed = secrets.randbits(32) if seed is None else seed
    known_sizes = [server.vocab_size for server in servers if server.vocab_size]
    prompts = PromptSource(vocab_size or min(known_sizes, default=_ASSUMED_VOCAB_SIZE), seed)
    prompt_tokens, output_tokens = workload.typical_request()
    for server in servers:
        progress(f"warming up {server.url}")
        server.complete(prompts.generate(min(prompt_tokens, _WARM_UP_PROMPT_TOKENS)), min(output_tokens, 16))
    results: list[tuple[Server, list[ResultT]]] = [(server, []) for server in servers]
    for repeat in range(repeats):
        # A, B, B, A: a machine that drifts then favours neither.
        for server, runs in reversed(results) if repeat % 2 else results:
            progress(f"run {repeat + 1} of {repeats} on {server.url}")
            runs.append(workload.run(server, prompts, progress))
    return Comparison(seed, [ServerRuns(server.url, server.model, runs) for server, runs in results])
