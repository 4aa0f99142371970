"""The flags that people type for llama.cpp, vLLM, SGLang and Ollama, and what each means here.

Such a flag becomes ours, or is dropped if what it asks for is true anyway, or is refused with advice.
"""

from collections.abc import Mapping
from typing import NamedTuple

_ANY = r"[^-].*"


class ForeignFlag(NamedTuple):
    """Our arguments are separated by spaces, and have `{}` for the flag's value. None refuses the flag."""

    advice: str
    by_value: Mapping[str, str | None] = {}  # ours, for the first pattern that its value matches
    alone: str | None = None  # ours, if it comes without a value


def _renamed(ours: str, default: str = "(?!)") -> ForeignFlag:
    """`default` matches the values that leave the choice to the server."""
    return ForeignFlag(f"use {ours}", {default: "", _ANY: ours + "={}"})


def _switch(ours: str, value: str) -> ForeignFlag:
    return ForeignFlag(f"use {ours} {value}", alone=f"{ours}={value}")


def _needless(reason: str, values: str | None = None) -> ForeignFlag:
    """It is dropped, if it has one of the `values` or else takes none."""
    advice = f"{reason}, so leave it out"
    return ForeignFlag(advice, {values: ""}) if values else ForeignFlag(advice, alone="")


_FLAGS = {
    # The model
    "-m --model --model-path -hf -hfr --hf-repo": ForeignFlag("give it as MODEL", {_ANY: "{}"}),
    "-hff --hf-file": ForeignFlag("name the model as OWNER/REPO:FILE"),
    "-mu --model-url -dr --docker-repo": ForeignFlag("give a downloaded file, or OWNER/REPO, as MODEL"),
    "-hft --hf-token": ForeignFlag("set HF_TOKEN in the environment"),
    "--download-dir": ForeignFlag("set HF_HUB_CACHE in the environment"),
    "--offline": ForeignFlag("set HF_HUB_OFFLINE=1 in the environment"),
    "-a --alias": _renamed("--served-model-name"),
    "--tokenizer-path": _renamed("--tokenizer"),
    "--tokenizer-revision --code-revision": ForeignFlag("--revision is for all of the model's files"),
    "--tokenizer-mode --generation-config": _needless("the model's own files are always used", "auto"),
    "--trust-remote-code --no-trust-remote-code": _needless(
        "no code from a model's repository is needed, or ever run"
    ),
    "-q --quantization": ForeignFlag("use --quantize int8 or int4, or a quantized GGUF file"),
    "-c --ctx-size --context-length --n-ctx --num-ctx": _renamed("--max-model-len", default="0"),
    "--context-shift --keep --allow-auto-truncate": ForeignFlag(
        "use --truncation auto, which drops a chat's oldest turns"
    ),
    "--no-context-shift": _switch("--truncation", "disabled"),
    "--rope-scaling --rope-scale --rope-theta --rope-freq-base --rope-freq-scale --yarn-orig-ctx "
    "--hf-overrides --json-model-override-args --override-kv": ForeignFlag(
        "a model's settings cannot be overridden: edit config.json in a copy of its folder"
    ),
    "--lora --lora-scaled --enable-lora --lora-modules --lora-paths --max-loras --max-lora-rank": ForeignFlag(
        "adapters are not supported: merge one into its model, and serve that as MODEL or with --extra-model"
    ),
    "-mm --mmproj --mmproj-url --limit-mm-per-prompt --enable-multimodal": ForeignFlag(
        "images and audio are not supported, so leave it out"
    ),
    "--no-mmproj --no-mmproj-offload --language-model-only": _needless(
        "only a model's text decoder is ever loaded"
    ),
    # More models
    "--embedding --embeddings --is-embedding --rerank --reranking --pooling --task --runner --convert": (
        ForeignFlag("add an embedding or rerank model with --extra-model NAME=MODEL")
    ),
    "--models-dir --models-preset": ForeignFlag("name each model with --extra-model NAME=MODEL"),
    "--models-max": _renamed("--max-loaded-models", default="0"),
    "--keepalive --keep-alive --sleep-idle-seconds --enable-sleep-mode": ForeignFlag(
        "a model stays loaded until another needs its room: see --max-loaded-models"
    ),
    # The hardware
    "-t --n-threads --num-thread": _renamed("--threads", default="0|-1"),
    "-dev": _renamed("--device"),
    "-tb --threads-batch --threads-http": ForeignFlag("--threads is the one number of threads"),
    "-ngl --gpu-layers --n-gpu-layers --num-gpu": ForeignFlag(
        "a model runs wholly on one device: use --device cuda or --device cpu",
        {"0": "--device=cpu", r"-1|all|auto|99|[1-9]\d{2,}": ""},
    ),
    "-cmoe --cpu-moe -ncmoe --n-cpu-moe -ot --override-tensor --cpu-offload-gb -nkvo --no-kv-offload": (
        ForeignFlag("offloading is not supported: a model runs wholly on one --device")
    ),
    "-tp --tp --tp-size --tensor-parallel-size -pp --pp-size --pipeline-parallel-size -ts --tensor-split "
    "-sm --split-mode --enable-expert-parallel --ep-size --distributed-executor-backend --rpc": ForeignFlag(
        "splitting a model is not supported: it runs on one --device, and `trunkline fleet` runs copies",
        {"1|none": ""},
    ),
    "-dp --dp --dp-size --data-parallel-size": ForeignFlag("use `trunkline fleet --replicas N`", {"1": ""}),
    "-mg --main-gpu --base-gpu-id": ForeignFlag("choose the card with CUDA_VISIBLE_DEVICES", {"0": ""}),
    "-fa --flash-attn": ForeignFlag(
        "fused attention is always on, so leave it out", {"on|auto|1|true": "", "off|0|false": None}, alone=""
    ),
    "--enforce-eager --disable-cuda-graph --compilation-config --enable-torch-compile --attention-backend "
    "-O0 -O1 -O2 -O3 --async-scheduling "
    "--mlock --mmap --no-mmap -lm --load-mode --numa --warmup --no-warmup": ForeignFlag(
        "how a model is loaded and which kernels run it are not settings, so leave it out"
    ),
    # The cache
    "--enable-prefix-caching --cache-prompt": _needless("prefix caching is always on"),
    "--no-enable-prefix-caching --disable-radix-cache --no-cache-prompt": ForeignFlag(
        'prefix caching is always on, but a request can send "cache_prompt": false'
    ),
    "--cache-reuse -sps --slot-prompt-similarity --swa-full -ctxcp --ctx-checkpoints": ForeignFlag(
        "prefix caching is always on, and exact to the token, so leave it out"
    ),
    "-kvu --kv-unified": _needless("all requests always share one cache"),
    "--gpu-memory-utilization --mem-fraction-static --num-gpu-blocks-override -fit --fit": ForeignFlag(
        "the cache is sized from free memory: to limit it, use --cache-size, such as 4GiB"
    ),
    "--kv-cache-memory-bytes": _renamed("--cache-size"),
    "--max-total-tokens": _renamed("--cache-tokens"),
    "--block-size": _renamed("--page-size"),
    "-ctk --cache-type-k -ctv --cache-type-v": ForeignFlag(
        "use --kv-cache-dtype auto or int8, which is for both keys and values",
        {"q8_0": "--kv-cache-dtype=int8", "f16|bf16": "--kv-cache-dtype=auto"},
    ),
    "-cram --cache-ram --swap-space --kv-offloading-size --enable-hierarchical-cache --hicache-ratio "
    "--hicache-size": ForeignFlag("add a tier in host memory with --host-cache-ratio"),
    "--slot-save-path --prompt-cache --hicache-storage-backend --kv-transfer-config": ForeignFlag(
        "keep the cache with --disk-cache DIR, or share it with --shared-cache URL"
    ),
    # Batching
    "-np --parallel --max-num-seqs --max-running-requests": ForeignFlag(
        "batching is always on, for as many requests as fit --cache-size, so leave it out", {"-1": ""}
    ),
    "-cb --cont-batching --enable-chunked-prefill": _needless("batching with chunked prefill is always on"),
    "-b --batch-size -ub --ubatch-size --max-num-batched-tokens --chunked-prefill-size": ForeignFlag(
        "chunked prefill is always on, and sizes its own steps, so leave it out"
    ),
    "--max-queued-requests": _renamed("--max-queue"),
    # Speculative decoding
    "-md --model-draft --spec-draft-model -hfd --hf-repo-draft": ForeignFlag(
        "use --speculate draft with --draft-model", {_ANY: "--speculate=draft --draft-model={}"}
    ),
    "--speculative-config --speculative-model --speculative-algorithm --spec-type": ForeignFlag(
        "use --speculate lookup, mtp, draft or eagle3, the last two with --draft-model"
    ),
    "--speculative-draft-model-path": _renamed("--draft-model"),
    "--speculative-num-steps --num-speculative-tokens": _renamed("--draft-steps"),
    "--speculative-eagle-topk": _renamed("--draft-topk"),
    "--speculative-num-draft-tokens": _renamed("--draft-tokens"),
    "--draft --draft-max --draft-min --spec-draft-n-max --spec-draft-n-min": ForeignFlag(
        "a draft is as deep as is fastest, unless --draft-steps fixes its depth"
    ),
    # Chats
    "--jinja": _needless("the model's Jinja template is always on"),
    "--no-jinja": ForeignFlag("the model's Jinja template is always on, but --chat-template replaces it"),
    "--chat-template-content-format": _needless("it is found from the chat template", _ANY),
    "--chat-template-file": _renamed("--chat-template"),
    "--enable-auto-tool-choice --enable-reasoning": _needless("tool calls and reasoning are always on"),
    "--tool-call-parser --reasoning-parser": _needless("the format is found from the chat template", _ANY),
    "--reasoning-format": ForeignFlag('a request can send "reasoning_format"', {"auto|deepseek": ""}),
    "-rea --reasoning --reasoning-budget --reasoning-effort --think --chat-template-kwargs "
    "--default-chat-template-kwargs": ForeignFlag(
        "send enable_thinking, reasoning_effort, reasoning_budget or chat_template_kwargs in each request"
    ),
    "-n --predict --n-predict --temp --temperature --top-k --top-p --min-p -s --seed --random-seed "
    "--repeat-penalty --repeat-last-n --presence-penalty --frequency-penalty --ignore-eos --samplers "
    "--typical --mirostat --dry-multiplier --xtc-probability --override-generation-config": ForeignFlag(
        "sampling is set in each request, by fields such as max_tokens, temperature and seed, and its "
        "defaults are the model's"
    ),
    "--grammar --grammar-file -j --json-schema --format --guided-decoding-backend --grammar-backend "
    "--structured-outputs-config": ForeignFlag(
        "grammars are always on: send grammar, json_schema or structured_outputs in each request"
    ),
    # HTTP and logs
    "--cors-origins": _renamed("--allowed-origins"),
    "--allowed-methods --allowed-headers --cors-methods --cors-headers --allow-credentials": ForeignFlag(
        "a page in --allowed-origins may use any method and header, but no cookie, so leave it out"
    ),
    "-to --timeout": ForeignFlag("a reply has no time limit, so leave it out"),
    "--slots --no-slots --props": ForeignFlag("GET /metrics and /server_info are always on, so leave it out"),
    "--enable-request-id-headers": _needless("every reply has an X-Request-Id"),
    "--api-key-file": ForeignFlag("put --api-key in a --config file, or set TRUNKLINE_API_KEY"),
    "--ssl-key-file --ssl-cert-file --ssl-keyfile --ssl-certfile --api-prefix --root-path": ForeignFlag(
        "TLS and path prefixes are not supported: put a reverse proxy in front"
    ),
    "--metrics --enable-metrics": _needless("/metrics is always on"),
    "--enable-prompt-tokens-details --enable-cache-report": _needless("replies always count cached tokens"),
    "--no-webui --no-ui": ForeignFlag("the dashboard is always on, and --api-key protects its data"),
    "-v --verbose --log-verbose": _switch("--log-level", "debug"),
    "--log-disable --disable-uvicorn-access-log": _switch("--log-level", "warning"),
    "-lv --verbosity --log-verbosity --uvicorn-log-level --log-requests --enable-log-requests": ForeignFlag(
        "use --log-level, whose default has a line for each request"
    ),
    "--disable-log-requests --disable-log-stats": _needless("prompts and periodic figures are never logged"),
    "--log-jsonl": _switch("--log-format", "json"),
    "--log-file": ForeignFlag("the log goes to stderr, so redirect that"),
}
FOREIGN_FLAGS = {name: flag for names, flag in _FLAGS.items() for name in names.split()}
# Other servers' words for the values of our own flags.
FOREIGN_VALUES = {
    "dtype": {
        **dict.fromkeys(["half", "fp16", "f16"], "float16"),
        **dict.fromkeys(["float", "fp32", "f32"], "float32"),
        "bf16": "bfloat16",
    },
    "kv_cache_dtype": {"q8_0": "int8"},
    "device": {"none": "cpu", "cuda0": "cuda"},
    "load_format": {"safetensors": "auto", "gguf": "auto"},
    "log_level": {"warn": "warning"},
}
