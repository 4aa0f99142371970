"""A server that is asked about made-up documents."""

import json
import random
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import psutil
from huggingface_hub import hf_hub_download

from benchmarks.local_server import started
from trunkline.bench.client import BenchError
from trunkline.bench.texts import CHATS, DOCUMENT

_WORDS = sorted(set(re.findall(r"\b[a-z]+\b", " ".join([DOCUMENT, *CHATS]))))
_IDLE_SECONDS = 0.3
# So small that two cores prefill 200,000 tokens in minutes. It gets random weights.
_SHAPE = {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
_RECURRENT = {  # as Qwen3.5: three Gated DeltaNet layers, and then one of attention
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "num_hidden_layers": 4,
    "layer_types": [*["linear_attention"] * 3, "full_attention"],
    "linear_conv_kernel_dim": 4,
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 4),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 64),
}


def words(count: int, seed: int) -> str:
    """About one token each."""
    return " ".join(random.Random(seed).choices(_WORDS, k=count))


def say(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


class Rig:
    def __init__(self, process: subprocess.Popen[bytes], http: httpx.Client) -> None:
        self.http = http
        self.front = psutil.Process(process.pid)
        (self.engine,) = self.front.children()

    def post(self, path: str, **body: Any) -> dict[str, Any]:
        if not (response := self.http.post(path, json=body)).is_success:
            raise BenchError(f"{path} answered {response.status_code}: {response.text}")
        reply: dict[str, Any] = response.json()
        return reply

    def chat(self, messages: list[dict[str, str]], **fields: Any) -> dict[str, Any]:
        """Adds `seconds` to the reply. By default that is the time to its one token."""
        began = time.perf_counter()
        reply = self.post(
            "/v1/chat/completions", messages=messages, **{"max_tokens": 1, "temperature": 0} | fields
        )
        return reply | {"seconds": time.perf_counter() - began}

    def computed_tokens(self) -> int:
        (count,) = re.findall(
            r"^trunkline_prefill_tokens_total (.*)", self.http.get("/metrics").text, re.MULTILINE
        )
        return int(float(count))

    def wait_until_idle(self) -> None:
        """Until it has stopped reading ahead."""
        before = -1
        while before != (before := self.computed_tokens()) or self.engine.cpu_percent(_IDLE_SECONDS) > 20:
            time.sleep(_IDLE_SECONDS)

    def peak_mib(self) -> float:
        """The engine's largest resident size."""
        (kib,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.engine.pid}/status").read_text())
        return int(kib) / 1024


@contextmanager
def running(model: Path | str, *flags: object) -> Iterator[Rig]:
    with (
        started(model, *map(str, flags)) as (process, url),
        httpx.Client(base_url=url, timeout=None, trust_env=False) as http,
    ):
        yield Rig(process, http)


def small_model(model: str, folder: Path, context: int, *, recurrent: bool = False) -> Path:
    """A folder for `--load-format dummy`, with the tokenizer and the template of `model`."""
    folder.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(model, name), folder)
    config = json.loads(Path(hf_hub_download(model, "config.json")).read_bytes())
    config |= _SHAPE | (_RECURRENT if recurrent else {}) | {"max_position_embeddings": context}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def cached(reply: dict[str, Any]) -> int:
    return int(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
