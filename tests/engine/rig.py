"""A real engine in this process, stepped by hand."""

from array import array
from dataclasses import dataclass, field
from itertools import count
from random import Random

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.tiny import VOCAB_SIZE
from trunkline.engine.assembly import assemble
from trunkline.messages import Abort, Failed, Flush, Generated, Prefilled, Submit
from trunkline.records import Namespace, Sampling, SpeculationCounts
from trunkline.settings import Settings
from trunkline.sources.opening import open_source


def random_tokens(length, seed):
    return Random(seed).choices(range(3, VOCAB_SIZE), k=length)


def poison_token(folder, token):
    """Makes a saved model's state NaN from wherever that token stands."""
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    table = (
        "backbone.embeddings.weight" if "backbone.norm_f.weight" in weights else "model.embed_tokens.weight"
    )
    weights[table][token, 0] = torch.nan
    (folder / "model.safetensors").unlink()  # whoever has it mapped keeps the sound one
    save_file(weights, folder / "model.safetensors")
    return folder


@dataclass
class Reply:
    request_id: int
    prompt: list
    outputs: list
    scores: list
    cache: object = None
    prompt_scores: list | None = None
    speculation: SpeculationCounts = field(default_factory=SpeculationCounts)
    failure: str | None = None
    finish_reasons: list = field(default_factory=list)

    @property
    def output(self):
        return self.outputs[0]

    def logprobs(self, choice=0):
        return [score.logprob for score in self.scores[choice]]

    def assert_matches(self, oracle):
        assert len(self.finish_reasons) == len(self.outputs)
        for choice, output in enumerate(self.outputs):
            assert self.logprobs(choice) == pytest.approx(oracle.scores(self.prompt, output), abs=1e-3)


class Rig:
    def __init__(self, folder, **options):
        defaults = {"device": "cpu", "dtype": "float32", "threads": 2, "cache_tokens": 4096}
        settings = Settings(model=str(folder), **defaults | options)
        self.engine, self.info = assemble(settings, open_source(str(folder)))
        self._replies = {}
        self._ids = count()

    @property
    def runner(self):
        launcher = self.engine._runner
        return getattr(launcher, "runner", launcher)

    @property
    def stats(self):
        return self.engine.stats()

    def submit(
        self,
        prompt,
        max_tokens=4,
        *,
        choices=1,
        pins=(),
        boundaries=(),
        tenant="",
        use_cache=True,
        **sampling,
    ):
        request_id = next(self._ids)
        sampling = Sampling(max_tokens, **{"temperature": 0, "logprobs": 0} | sampling)
        self.engine.handle(
            Submit(
                request_id,
                array("i", prompt),
                sampling,
                choices,
                Namespace(tenant),
                use_cache,
                0,
                pins,
                tuple(boundaries),
            )
        )
        lists = ([[] for _ in range(choices)] for _ in range(2))
        reply = self._replies[request_id] = Reply(request_id, list(prompt), *lists)
        return reply

    def ask(self, prompt, max_tokens=4, **options):
        reply = self.submit(prompt, max_tokens, **options)
        self.finish()
        return reply

    def hang_up(self, reply):
        self.engine.handle(Abort(reply.request_id))

    def flush(self, tenant=""):
        self.engine.handle(Flush(next(self._ids), tenant))

    def step(self, times=1):
        for _ in range(times):
            self.engine.step()
        self._receive(self.engine.report())

    def finish(self):
        self._receive(self.engine.run_until_idle())
        assert self.stats.locked_tokens == 0

    def _receive(self, report):
        for event in report.events:
            reply = self._replies.get(event.request_id)
            if isinstance(event, Prefilled):
                reply.cache, reply.prompt_scores = event.cache, event.prompt_scores
            elif isinstance(event, Generated):
                reply.outputs[event.choice] += event.tokens
                reply.speculation += (
                    SpeculationCounts(1, len(event.tokens)) if event.verified else SpeculationCounts()
                )
                reply.scores[event.choice] += event.scores or []
                reply.finish_reasons += [event.finish_reason] if event.finish_reason else []
            elif isinstance(event, Failed):
                reply.failure = event.cause
