"""Hit rates of two replicas, and of one server as large: `python -m benchmarks.routing`."""

import json
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import tokenizers
import typer

from trunkline.bench.client import Server, TimedReply
from trunkline.bench.multiturn import Multiturn
from trunkline.bench.prompts import PromptSource, TokenPrompt
from trunkline.fleet import launcher

_VOCAB_SIZE = 4096
_CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": _VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 32768,
}
_POLICIES = ("cache_aware", "round_robin")


class _TextServer(Server):
    """Sends prompts as text, which the router can read and the model's tokenizer turns back into the ids."""

    def take_turns(self, servers: list["_TextServer"]) -> None:
        """Requests go to each of them in turn, as they would behind a plain load balancer."""
        self._turns = cycle(servers)

    def complete(self, prompt: TokenPrompt, max_tokens: int, **extra_fields: object) -> TimedReply:
        fields = self._fields(max_tokens) | {"prompt": prompt.ids_text, "ignore_eos": True} | extra_fields
        return next(self._turns)._stream("/v1/completions", json.dumps(fields))


def _save_model(folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    vocabulary = {str(token): token for token in range(_VOCAB_SIZE)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(",", "removed")
    tokenizer.save(str(folder / "tokenizer.json"))


@contextmanager
def _router(servers: Sequence[launcher.ChildProcess]) -> Iterator[launcher.ChildProcess]:
    """`trunkline route`, on any free port."""
    command = [*launcher.TRUNKLINE, "route", *(part.url for part in servers), "--port", "0"]
    with launcher.child_process(command, stdout=subprocess.PIPE) as process:
        yield launcher.ChildProcess(launcher.read_url(process), process)


def _hit_rate(workload: Multiturn, model: str, tokens: int, policy: str | None, shared: bool) -> float | None:
    """On new processes: two replicas of `tokens` each, or with no policy one server of twice that."""
    count = 2 if policy else 1
    flags = [model, "--load-format", "dummy", "--device", "cpu", "--threads", "1", "--port", "0"]
    flags += ["--served-model-name", "tiny", "--cache-tokens", str(2 * tokens // count)]
    with ExitStack() as stack:
        store_url = stack.enter_context(launcher.store()).url if shared else None
        servers = stack.enter_context(launcher.replicas([flags] * count, store_url))
        if policy == "cache_aware":
            servers = [stack.enter_context(_router(servers))]
        server = stack.enter_context(_TextServer(servers[0].url))
        server.take_turns([server, *(stack.enter_context(_TextServer(part.url)) for part in servers[1:])])
        return workload.run(server, PromptSource(_VOCAB_SIZE, seed=0)).overall.hit_rate


def main(clients: int = 40, rounds: int = 8, turn_tokens: int = 128, replica_tokens: int = 20480) -> None:
    """Print the multi-turn benchmark's hit rate for each arrangement, with a tiny random model."""
    workload = Multiturn(clients, rounds, turn_tokens, rate=0)
    with TemporaryDirectory() as model:
        _save_model(Path(model))
        print(f"one server: {_hit_rate(workload, model, replica_tokens, None, False):.3f}", flush=True)
        for policy in _POLICIES:
            for shared in (False, True):
                rate = _hit_rate(workload, model, replica_tokens, policy, shared)
                print(f"{policy}, {'with' if shared else 'without'} the shared tier: {rate:.3f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
