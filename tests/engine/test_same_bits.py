"""A reply depends on the model, its settings, the prompt and the seed, and on nothing else: to the bit."""

from collections import Counter
from itertools import cycle
from random import Random
from typing import NamedTuple

import pytest

from tests.engine.rig import Rig, random_tokens
from tests.gguf_files import WIDE, TinyGguf
from tests.speculation.conftest import FEW_TOKENS
from tests.speculation.heads import PlainHead
from tests.speculation.own_heads import save_with_head
from tests.tiers.shared_rig import Store
from tests.tiny import FAMILIES, Oracle, save_tiny
from trunkline.kernels.cpu import backend
from trunkline.plan import StepBudget
from trunkline.records import CACHE_SOURCES


class Case(NamedTuple):
    family: str
    drafter: str
    tier: str = "disk"  # that outlives an engine
    shape: dict | None = None
    settings: dict | None = None
    gguf_types: tuple = ()


INT8_KV = {"kv_cache_dtype": "int8"}
MODELS = {
    family: Case(family, *others)
    for family, *others in zip(FAMILIES, cycle(["lookup", "eagle3", "draft"]), cycle(["disk", "shared"]))
} | {
    "wide window": Case("gemma3", "eagle3", shape={"sliding_window": 300}),
    "float32": Case("qwen3_5", "eagle3", settings={"dtype": "float32"}),
    "float16": Case("llama", "draft", settings={"dtype": "float16"}),
    "int8": Case("qwen3_moe", "eagle3", settings={"quantize": "int8"}),
    "int4": Case("llama", "lookup", shape=WIDE, settings={"quantize": "int4"}),
    "GGUF": Case(
        "qwen3_moe", "draft", gguf_types=("Q8_0", "Q4_0", "Q5_1", "IQ4_NL", "MXFP4", "Q4_1", "Q5_0")
    ),
    "own head": Case("qwen3_5_moe", "mtp"),
    "own head, latent": Case("deepseek_v3", "mtp", tier="shared"),
    "int8 KV": Case("llama", "draft", settings=INT8_KV, gguf_types=("Q8_0", "Q4_0")),
    "int8 KV, windows": Case("gemma4_small", "eagle3", "shared", settings=INT8_KV),
    "int8 KV, recurrent": Case("qwen3_5_moe", "mtp", settings=INT8_KV),
    "int8 KV, latent": Case("deepseek_v3", "mtp", "shared", settings=INT8_KV),
    "K-quants": Case(
        "llama", "lookup", shape=WIDE, gguf_types=("Q4_K", "Q6_K", "Q5_K", "Q3_K", "Q2_K", "IQ4_XS")
    ),
}
BIAS = dict.fromkeys(FEW_TOKENS, 12.0)  # so that drafts are often right
SAMPLINGS = [
    {"logprobs": 2},
    {"logit_bias": BIAS, "logprobs": 20},
    {"logit_bias": BIAS, "temperature": 1.5, "seed": 3, "choices": 2},
    {"temperature": 0.9, "top_p": 0.9, "top_k": 40, "seed": 4, "prompt_logprobs": 1},
    {"logit_bias": BIAS, "frequency_penalty": 0.3, "repetition_penalty": 1.1},
]
LONGEST_PROMPT, UNRELATED_PROMPT, REPLY_TOKENS = 440, 120, 24


def save_guesser(folder):
    """A draft model that says one of the few tokens at random."""
    model = Oracle(save_tiny("llama", folder / "any", num_hidden_layers=1)).model
    model.lm_head.weight.data = model.lm_head.weight.data.clone()
    model.lm_head.weight.data[FEW_TOKENS] *= 1000
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=MODELS)
def case(request):
    return MODELS[request.param]


@pytest.fixture(scope="module")
def model(case, tmp_path_factory):
    """Its path, and the settings that add its drafter."""
    folder, shape = tmp_path_factory.mktemp("model"), {"num_hidden_layers": 4} | (case.shape or {})
    if case.family.startswith(("gemma4", "granite", "nemotron")):  # whose configs list their layers
        del shape["num_hidden_layers"]
    if case.drafter == "mtp":
        path, oracle = folder, save_with_head(case.family, folder).oracle
    elif case.gguf_types:
        file = TinyGguf(case.family, case.gguf_types, **shape)
        path, oracle = file.save(folder / "model.gguf"), file.oracle
    else:
        path = save_tiny(case.family, folder, **shape)
        oracle = Oracle(path)
    drafter = {"speculate": case.drafter, "draft_steps": 3}
    if case.drafter == "eagle3":
        head = PlainHead(oracle.model, aux_layers=[0, 1, 2], vocabulary=FEW_TOKENS).save(folder / "head")
        drafter |= {"draft_model": str(head), "draft_topk": 2}
    elif case.drafter == "draft":
        drafter["draft_model"] = str(save_guesser(folder / "draft"))
    return path, drafter


@pytest.fixture
def storage(case, tmp_path):
    if case.tier == "disk":
        yield {"disk_cache": tmp_path}
    else:
        store = Store(tmp_path)
        yield {"shared_cache": store.url}
        store.kill()


def bits_of(reply):
    assert len(reply.finish_reasons) == len(reply.outputs)
    return reply.outputs, reply.scores, reply.prompt_scores and list(reply.prompt_scores)


def cold_answers(rig, dice):
    """Branches of one document; next turns, whose prompts hold decoded tokens; and last, two unrelated."""
    document, answers = random_tokens(LONGEST_PROMPT - 2 * REPLY_TOKENS, dice.random()), []

    def ask(prompt, sampling):
        reply = rig.ask(prompt, REPLY_TOKENS, use_cache=False, **sampling)
        answers.append((prompt, sampling, bits_of(reply)))
        return reply.output

    for number, sampling in enumerate(SAMPLINGS):
        shared = len(document) if number < 2 else dice.randrange(100, len(document))
        prompt = document[:shared] + random_tokens(dice.randrange(1, 20), dice.random())
        output = ask(prompt, sampling)
        if number % 2:
            ask([*prompt, *output, 5], SAMPLINGS[1])
    for sampling in SAMPLINGS[:2]:
        ask(random_tokens(UNRELATED_PROMPT, dice.random()), sampling)
    return answers


@pytest.mark.parametrize("variant", backend.VARIANTS)
def test_hits_chunks_batches_tiers_threads_and_drafts_change_no_bit(
    case, model, variant, storage, monkeypatch
):
    (path, drafter), settings = model, {"dtype": "bfloat16"} | (case.settings or {})
    dice, happened = Random(f"{case} {variant}"), Counter()
    monkeypatch.setattr(backend, "VARIANTS", {variant: backend.VARIANTS[variant]})
    alone = Rig(path, threads=1, **settings)
    answers = cold_answers(alone, dice)

    def start(**options):
        rig = Rig(path, threads=dice.randint(2, 3), page_size=dice.choice([1, 16, 64]), **settings | options)
        rig.engine.scheduler._planner.budget = StepBudget(dice.randint(60, 300), dice.randint(7, 128))
        rig.runner.watcher = lambda _, trace: happened.update(
            shared_reads=sum(not read.causal for read in trace.layout.reads)
        )
        return rig

    def ask_again(rig, asks, longest_gap):
        replies = []
        for prompt, sampling, _ in asks:
            replies.append(rig.submit(prompt, REPLY_TOKENS, **sampling))
            rig.step(dice.randint(0, longest_gap))
        rig.finish()
        for reply, (_, sampling, expected) in zip(replies, asks, strict=True):
            assert bits_of(reply) == expected, (sampling, reply.cache)
            happened.update({source: getattr(reply.cache, source) for source in CACHE_SOURCES})
            happened["accepted"] += reply.speculation.tokens - reply.speculation.steps
        happened["preemptions"] += rig.stats.preemptions

    for asks in (answers, dice.sample(answers, len(answers))):  # the second time after a restart
        rig = start(cache_tokens=32768, **storage, **drafter)
        ask_again(rig, asks, longest_gap=1)
        rig.engine.close()

    first_turn, next_turn = answers[1:3]
    room = LONGEST_PROMPT + REPLY_TOKENS + 3 * alone.info.checkpoint_tokens
    rig = start(cache_tokens=room, host_cache_ratio=4)
    ask_again(rig, [first_turn], longest_gap=0)
    rig.ask(random_tokens(room - 1, 0), 0, use_cache=False)
    ask_again(rig, [next_turn], longest_gap=0)

    too_small_for_both = start(cache_tokens=2 * UNRELATED_PROMPT + REPLY_TOKENS)
    ask_again(too_small_for_both, answers[-2:], longest_gap=0)

    needed = {"device", "in_flight", "host", case.tier, "shared_reads", "accepted", "preemptions"}
    if not rig.runner.model.attention_shapes:  # windows are not shared
        needed.remove("shared_reads")
    assert needed <= set(+happened)


def test_equally_likely_alternatives_keep_their_order_beside_a_request_for_more(tmp_path):
    model = Oracle(save_tiny("llama", tmp_path, num_hidden_layers=1, tie_word_embeddings=False)).model
    model.lm_head.weight.data = model.lm_head.weight.data[:8].repeat(40, 1)
    model.save_pretrained(tmp_path / "tied")
    rig, prompt = Rig(tmp_path / "tied"), random_tokens(5, 0)
    alone = rig.ask(prompt, logprobs=3)
    assert len({logprob for _, logprob in alone.scores[0][0].top}) == 1
    beside, _ = rig.submit(prompt, logprobs=3), rig.ask(random_tokens(5, 1), logprobs=20)
    assert beside.scores == alone.scores
