"""The order and the window, on the real scheduler and cache. The world checks every answer."""

import json
import subprocess
import sys
from array import array
from collections import deque
from dataclasses import replace
from itertools import count
from random import Random

import pytest

from benchmarks.batch import trie_size
from tests.simulation.world import World
from trunkline.batch.ordering import turns
from trunkline.batch.window import Window
from trunkline.batch.worklist import open_worklist
from trunkline.cache.eviction.adaptive import Adaptive
from trunkline.cache.eviction.interface import Lru
from trunkline.messages import EngineInfo, Submit
from trunkline.plan import StateNeeds
from trunkline.records import NamedPin, Namespace, Sampling

CHECKPOINT = 20


def in_order(prompts, salts=None):
    with open_worklist() as worklist:
        for number, prompt in enumerate(prompts):
            worklist.add_prompt(number, salts[number] if salts else "", array("i", prompt))
        return list(turns(worklist.sorted_prompts()))


def make_window(cache_tokens, checkpoint_tokens=0, *pins, **options):
    return Window(
        EngineInfo("", "", cache_tokens, 0, 1, cache_tokens, 0, frozenset(), checkpoint_tokens),
        *pins,
        **options,
    )


def make_submit(request_id, prompt, max_tokens=1, **options):
    return Submit(request_id, array("i", prompt), Sampling(max_tokens, temperature=0), **options)


def test_a_lines_forks_are_what_it_shares_with_each_later_line_of_its_salt():
    rng = Random(0)
    lines = [
        (rng.choices([1, 256, 257], k=rng.randint(1, 7)), rng.choice(["", "a", "a\0"])) for _ in range(200)
    ]
    prompts, salts = zip(*dict.fromkeys((tuple(prompt), salt) for prompt, salt in lines), strict=True)
    order = in_order(prompts, salts)
    assert sorted(turn.number for turn in order) == list(range(len(prompts)))
    for index, (number, forks) in enumerate(order):
        later = [prompts[turn.number] for turn in order[index + 1 :] if salts[turn.number] == salts[number]]
        shared = {len(prompts[number]) + len(other) - trie_size([prompts[number], other]) for other in later}
        assert forks == sorted(shared - {0})


def test_a_repeated_prompt_forks_before_its_last_token():
    assert in_order([[1, 2, 3, 4], [1, 2, 3], [1, 2, 3]]) == [(1, [2]), (2, [3]), (0, [])]


def nested_prompts(rng):
    """Documents with a few chapters, each with one question or many. The last token is each one's own."""
    prompts, ids = [], count(1000)
    for _ in range(6):
        document = [1, 2, *rng.choices(range(3, 90), k=150)]
        for _ in range(rng.randint(1, 3)):
            chapter = document + rng.choices(range(3, 90), k=50)
            prompts += [
                [*chapter, *rng.choices(range(3, 7), k=3), next(ids)] for _ in range(rng.choice([1, 2, 9]))
            ]
    rng.shuffle(prompts)
    return prompts


def run_in_order(world, window, prompts, reply_lengths, rng):
    """Returns the most requests that ran at once."""
    waiting, running, most_running = deque(), [], 0
    for rank, (number, forks) in enumerate(in_order(prompts)):
        submit = make_submit(rank, prompts[number], reply_lengths[rank])
        waiting.append(replace(submit, forks=window.affordable_forks(submit, forks)))
    while waiting or running:
        while waiting and window.admit(submit := waiting[0]):
            options = {"priority": waiting.popleft().request_id, "forks": submit.forks}
            running.append(world.submit(submit.prompt, submit.sampling.max_tokens, **options))
        world.step(rng.randint(1, 3))  # as the front end lags behind the engine
        most_running = max(most_running, world.stats.running)
        for call in [call for call in running if call.done]:
            running.remove(call)
            window.remove(call.submit.request_id, len(call.outputs[0]))
    return most_running


@pytest.mark.parametrize(
    ("policy", "host", "storage"),
    [(Adaptive, 0, False), (Lru, 0, False), (Adaptive, 420, False), (Adaptive, 0, True)],
)
@pytest.mark.parametrize("checkpoint", [0, CHECKPOINT])
def test_each_token_of_the_trie_is_computed_once_with_room_for_two_prefixes(
    checkpoint, policy, host, storage
):
    rng, states = Random(1), StateNeeds(16, checkpoint, 32) if checkpoint else None
    world = World(1, device=420, host=host, storage=storage, policy=policy, states=states)
    window = make_window(420, checkpoint, has_storage=storage)
    prompts = nested_prompts(rng)
    most_running = run_in_order(world, window, prompts, [rng.choice([1, 1, 4, 30]) for _ in prompts], rng)
    assert (world.stats.prefill_tokens, world.stats.preemptions) == (trie_size(prompts), 0)
    assert most_running >= 3


def test_a_few_long_replies_do_not_cost_a_recurrent_model_its_checkpoints():
    world = World(1, device=420, states=StateNeeds(16, CHECKPOINT, 32))
    prompts = [[1] * 200 + [1000 + number] for number in range(200)]
    reply_lengths = [1 if rank % 10 else 60 for rank in range(200)]
    assert run_in_order(world, make_window(420, CHECKPOINT), prompts, reply_lengths, Random(1)) >= 3
    assert world.stats.prefill_tokens == trie_size(prompts)


def admitted(window, submits):
    return next(index for index, submit in enumerate(submits) if not window.admit(submit))


def test_the_window_pays_once_for_a_shared_prefix_and_for_as_long_as_any_line_has_it():
    window = make_window(200)
    assert admitted(window, (make_submit(n, [1] * 100 + [n], 8) for n in count())) == 10
    for request_id in range(9):
        window.remove(request_id, 8)
    assert not window.admit(make_submit(10, [2] * 82, 8))
    assert window.admit(make_submit(10, [2] * 81, 8))


def test_prompts_that_may_not_share_are_paid_for_whole():
    salted = (make_submit(n, [1] * 48, namespace=Namespace("", str(n))) for n in count())
    uncached = (make_submit(n, [1] * 48, use_cache=False) for n in count())
    assert admitted(make_window(200), salted) == admitted(make_window(200), uncached) == 4


def test_a_named_pin_is_paid_for_once():
    window = make_window(
        200, 0, [NamedPin(name="p", namespace=Namespace(), tokens=array("i", [1] * 100), ttl=None)], 100
    )
    assert (
        admitted(
            window, (make_submit(n, [1] * 100 + [n] * 8, prefix="p", prefix_tokens=100) for n in count())
        )
        == 10
    )


def test_replies_without_a_limit_are_given_the_room_that_earlier_ones_needed():
    window = make_window(2000)
    at_first = admitted(window, (make_submit(n, [n], 1999) for n in count()))
    for request_id in range(at_first, 200):
        window.remove(request_id - at_first, 10)
        assert window.admit(make_submit(request_id, [request_id], 1999))
    assert 1 < at_first < 10
    assert admitted(window, (make_submit(n, [n], 1999) for n in count(200))) > 70


def test_a_tight_cache_keeps_the_checkpoint_that_saves_most():
    submit, forks = make_submit(0, [1] * 210), [3, 200, 202]
    assert make_window(400, 150).affordable_forks(submit, forks) == (200,)
    assert make_window(4000, 150).affordable_forks(submit, forks) == (3, 200, 202)


def test_the_benchmarks_recurrent_model_computes_only_the_trie():
    command = [sys.executable, "-m", "benchmarks.batch", "--layers=recurrent", "--lines=120", "--prefixes=6"]
    command += ["--prefix-tokens=1000", "--", "--threads=1", "--device=cpu"]
    figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert figures["computed_tokens"] == figures["fewest_tokens"] < figures["prompt_tokens"] / 10
