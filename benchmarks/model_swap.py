"""Two models in turn in one server: what a second visit reuses, how long it takes, and the memory."""

import argparse
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from benchmarks.knowledge_bases.rig import Rig, cached, running, say, words

_SAMPLE_SECONDS = 0.02


@contextmanager
def sampling_memory(front: psutil.Process) -> Iterator[list[float]]:
    """The resident MiB of the server's processes together, until the block ends."""
    samples: list[float] = []
    ended = threading.Event()

    def sample() -> None:
        while not ended.wait(_SAMPLE_SECONDS):
            with suppress(psutil.NoSuchProcess):
                samples.append(sum(each.memory_info().rss for each in [front, *front.children()]) / 2**20)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield samples
    finally:
        ended.set()
        sampler.join()


def visit(rig: Rig, model: str, document: str, label: str) -> None:
    reply = rig.chat([say("system", document), say("user", "What is this about?")], model=model)
    reused = f"{cached(reply)} of {reply['usage']['prompt_tokens']} tokens reused"
    print(f"{label}, {model}: {reused}, first token after {reply['seconds']:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model_swap", description=__doc__)
    parser.add_argument("models", nargs=2, metavar="MODEL")
    parser.add_argument("--words", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    (first, second), document = options.models, words(options.words, seed=0)
    flags = ["--cache-tokens", 2 * options.words, "--log-level", "warning", "--disk-cache"]
    for model in options.models:
        with tempfile.TemporaryDirectory() as disk, running(model, *flags, disk) as rig:
            with sampling_memory(rig.front) as samples:
                visit(rig, model, document, "alone")
            print(f"alone, {model}: at most {max(samples):.0f} MiB")
    swapping = ["--extra-model", second, "--max-loaded-models", 1]
    with tempfile.TemporaryDirectory() as disk, running(first, *flags, disk, *swapping) as rig:
        with sampling_memory(rig.front) as samples:
            for number in range(1, options.rounds + 1):
                for model in options.models:
                    visit(rig, model, document, f"visit {number}")
        print(f"in turn: at most {max(samples):.0f} MiB")


if __name__ == "__main__":
    main()
