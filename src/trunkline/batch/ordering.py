"""Orders the lines by their prompts' tokens, and finds where later prompts fork from each."""

from array import array
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import NamedTuple

from trunkline.batch.endpoints import prepare_body
from trunkline.batch.input_file import InputFile, Place
from trunkline.batch.progress import Progress, Tally
from trunkline.batch.results import Recipient
from trunkline.batch.worklist import Worklist
from trunkline.frontend.prepare import PreparedRequest
from trunkline.frontend.startup import Frontend
from trunkline.records import Tokens

_THREADS = 4  # the tokenizer runs outside the GIL, and the engine's cores are still idle
_LINES_AT_ONCE = 64


class Turn(NamedTuple):
    """A line, in its place in the order."""

    number: int
    forks: list[int]  # ascending: the positions in its prompt at which later lines branch off


class _SortKey(NamedTuple):
    salt: str
    tokens: Tokens


def prompt_order(job: PreparedRequest) -> bytes:
    """Sorts as the worklist does."""
    return job.submit.prompt.tobytes()


def tokenize_all(
    frontend: Frontend, source: InputFile, worklist: Worklist, tally: Tally, progress: Progress
) -> None:
    """Puts each line's prompt in the worklist, or else its refusal."""
    places, count = worklist.places(), 0
    with progress.stage("Sorting", tally.left, "lines") as reach, ThreadPoolExecutor(_THREADS) as threads:
        while some := list(islice(places, _LINES_AT_ONCE)):
            for place, key in zip(some, threads.map(partial(_sort_key, frontend, source), some), strict=True):
                if isinstance(key, _SortKey):
                    worklist.add_prompt(place.number, *key)
                else:
                    worklist.refuse(place.number, key)
                    tally.failed += 1
                reach(count := count + 1)


def _sort_key(frontend: Frontend, source: InputFile, place: Place) -> _SortKey | bytes:
    """Returns the line's result instead, if it is refused. A list of prompts goes where its first would."""
    request = source.read(place)
    try:
        submit = min(prepare_body(frontend, request.url, request.body).jobs, key=prompt_order).submit
    except BaseException as error:
        return Recipient(request.custom_id, request.url, place.digest).failure(error)
    return _SortKey(submit.namespace.salt, submit.prompt if submit.use_cache else array("i"))


def turns(sorted_prompts: Iterable[tuple[int, int]]) -> Iterator[Turn]:
    """Takes each line's number with the tokens that it shares with the line before it.

    What a line shares with a later one is the least that any two neighbours between them share. So its forks
    are the running minima of what follows.
    """
    numbers, shared = array("q"), array("i")
    for number, tokens in sorted_prompts:
        numbers.append(number)
        shared.append(tokens)
    shared.append(0)
    next_smaller = array("q", [0]) * len(shared)
    for index in reversed(range(len(numbers))):
        later = index + 1
        while shared[later] >= shared[index] > 0:
            later = next_smaller[later]
        next_smaller[index] = later
    for index, number in enumerate(numbers):
        forks, later = [], index + 1
        while shared[later]:
            forks.append(shared[later])
            later = next_smaller[later]
        yield Turn(number, forks[::-1])
