"""What `trunkline batch` computes with a small cache, and its memory: `python -m benchmarks.batch`.

The model is small and random, and has a token for each word. So the fewest tokens possible, which is the size
of the prompts' trie, can be counted here from the words alone.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import psutil
import typer
from tokenizers import Tokenizer, models, pre_tokenizers

_WORDS = [f"w{number}" for number in range(1000)]
_MARKERS = ["<end>", "<system>", "<user>", "<assistant>"]
_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_SHAPE = {
    "vocab_size": len(_MARKERS + _WORDS),
    "eos_token_id": 0,
    "max_position_embeddings": 2**17,
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
_SAMPLE_SECONDS = 0.05


class Layers(StrEnum):
    dense = "dense"
    window = "window"
    recurrent = "recurrent"


_CONFIGS: dict[Layers, dict[str, Any]] = {
    Layers.dense: {"model_type": "llama"},
    Layers.window: {
        "model_type": "gemma3_text",
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 128,
    },
    Layers.recurrent: {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention", "full_attention"],
        "linear_conv_kernel_dim": 4,
        **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
        **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 32),
    },
}


class Chat(NamedTuple):
    document: list[str]
    question: list[str]

    @property
    def tokens(self) -> list[str]:
        return ["<system>", *self.document, "<end>", "<user>", *self.question, "<end>", "<assistant>"]

    @property
    def messages(self) -> list[dict[str, str]]:
        turns = {"system": self.document, "user": self.question}
        return [{"role": role, "content": " ".join(words)} for role, words in turns.items()]


class Sample(NamedTuple):
    output_bytes: int
    front_bytes: int
    engine_bytes: int


def save_model(folder: Path, layers: Layers) -> None:
    vocabulary = {word: token for token, word in enumerate(_MARKERS + _WORDS)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=_WORDS[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(_MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "<end>", "chat_template": _TEMPLATE})
    )
    (folder / "config.json").write_text(json.dumps(_SHAPE | _CONFIGS[layers]))


def shuffled_chats(lines: int, prefixes: int, prefix_tokens: int) -> list[Chat]:
    rng = random.Random(0)
    documents = [rng.choices(_WORDS, k=prefix_tokens) for _ in range(prefixes)]
    chats = [
        Chat(documents[line % prefixes], rng.choices(_WORDS, k=rng.randint(4, 12))) for line in range(lines)
    ]
    rng.shuffle(chats)
    return chats


def trie_size(prompts: Iterable[Iterable[object]]) -> int:
    nodes: dict[tuple[int, object], int] = {}
    for prompt in prompts:
        node = 0
        for token in prompt:
            node = nodes.setdefault((node, token), len(nodes) + 1)
    return len(nodes)


def _input_lines(chats: list[Chat], max_tokens: int, top_logprobs: int) -> Iterator[str]:
    rng = random.Random(1)
    for number, chat in enumerate(chats):
        body = {"messages": chat.messages, "max_tokens": rng.randint(1, max_tokens), "ignore_eos": True}
        if top_logprobs:
            body |= {"logprobs": True, "top_logprobs": top_logprobs}
        yield json.dumps({"custom_id": str(number), "url": "/v1/chat/completions", "body": body}) + "\n"


def _run(command: list[str], output: Path) -> tuple[dict[str, Any], list[Sample]]:
    """Returns the summary, and the resident memory along the way."""
    samples = []
    with (
        tempfile.TemporaryFile("w+") as log,
        psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=log) as front,
    ):
        while front.poll() is None:
            with suppress(psutil.Error, FileNotFoundError):
                for engine in front.children():
                    samples.append(
                        Sample(output.stat().st_size, front.memory_info().rss, engine.memory_info().rss)
                    )
            time.sleep(_SAMPLE_SECONDS)
        log.seek(0)
        if front.returncode:
            sys.exit(log.read())
        return next(record for record in map(json.loads, log) if "computed_tokens" in record), samples


def _peaks_mib(samples: list[Sample], output_bytes: int) -> dict[str, list[int]]:
    """The most that each process has held by the time that some of the output is written."""
    so_far = [
        [each for each in samples if each.output_bytes <= output_bytes * quarters / 4]
        for quarters in range(5)
    ]
    return {
        "front": [max(each.front_bytes for each in some) >> 20 for some in so_far],
        "engine": [max(each.engine_bytes for each in some) >> 20 for some in so_far],
    }


def main(
    flags: Annotated[list[str] | None, typer.Argument(help="For trunkline batch, after --.")] = None,
    layers: Layers = Layers.dense,
    lines: int = 10_000,
    prefixes: int = 20,
    prefix_tokens: int = 2000,
    room: Annotated[float, typer.Option(help="The cache, in prefixes.")] = 2,
    max_tokens: Annotated[int, typer.Option(help="Each reply has from 1 to this many.")] = 8,
    top_logprobs: Annotated[int, typer.Option(help="Makes the output large.")] = 0,
) -> None:
    """Print the tokens computed beside the fewest possible, and peak memory at each quarter of the output."""
    chats = shuffled_chats(lines, prefixes, prefix_tokens)
    with tempfile.TemporaryDirectory() as name:
        source, output = Path(name, "input.jsonl"), Path(name, "output.jsonl")
        save_model(Path(name), layers)
        with source.open("w") as file:
            file.writelines(_input_lines(chats, max_tokens, top_logprobs))
        command = [
            sys.executable,
            "-m",
            "trunkline",
            "batch",
            name,
            f"--input={source}",
            f"--output={output}",
        ]
        command += ["--load-format=dummy", f"--cache-tokens={int(room * prefix_tokens)}", "--log-format=json"]
        started = time.perf_counter()
        summary, samples = _run([*command, *(flags or ())], output)
        seconds = time.perf_counter() - started
        with output.open() as file:
            prompt_tokens = sum(
                json.loads(line)["response"]["body"]["usage"]["prompt_tokens"] for line in file
            )
        input_bytes, output_bytes = source.stat().st_size, output.stat().st_size
    assert prompt_tokens == sum(len(chat.tokens) for chat in chats), "the trie is not of the real tokens"
    fewest = trie_size(chat.tokens for chat in chats)
    figures = {
        "prompt_tokens": prompt_tokens,
        "fewest_tokens": fewest,
        "computed_tokens": summary["computed_tokens"],
        "percent_over": round(100 * (summary["computed_tokens"] / fewest - 1), 2),
        "input_mib": input_bytes >> 20,
        "output_mib": output_bytes >> 20,
        "peak_mib_by_quarter": _peaks_mib(samples, output_bytes),
        "seconds": round(seconds, 1),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    typer.run(main)
