"""What happened in a soak, and what must have happened for it to count."""

import sys
import threading
import traceback
from collections import Counter, defaultdict
from contextlib import contextmanager

from trunkline.records import CACHE_SOURCES

HANG_SECONDS = 180  # for anything at all: the cores may be shared with other work
PROTOCOLS = ("chat", "completions", "responses", "messages", "generate")
_REQUIRED = {
    "answers": [*PROTOCOLS, *(f"{protocol} streamed" for protocol in PROTOCOLS)],
    "with": ["n", "logprobs", "echo", "schema", "tool", "salt", "unnamed pin", "truncation"],
    "cached tokens": CACHE_SOURCES,
    "checked": [*PROTOCOLS, *CACHE_SOURCES],
    "engine": ["preemptions", "accepted draft tokens"],
    "calls": ["pin", "unpin", "explain", "flush"],
    "pins on disk": [
        "named by prefix",
        "named by model",
        "read after a flood",
        "read after a flush",
        "read after a restart",
    ],
    "clients": ["hung up", "never read", "filled the socket"],
    "faults": [
        "failing grammar",
        "NaN beside a shared prefix",
        "flush during a stream",
        "locked index",
        "full disk under a pin",
    ],
    "restarts": ["tokens back from disk"],
}
_MOST_SHOWN = 20


class Tally:
    """For any thread."""

    def __init__(self, models):
        self.faults = []
        self.figures = defaultdict(dict)  # by server or model
        self._counts = {model: defaultdict(Counter) for model in models}
        self._lock = threading.Lock()

    def count(self, model, group, name, amount=1):
        with self._lock:
            self._counts[model][group][name] += amount

    def counted(self, model, group, name):
        with self._lock:
            return self._counts[model][group][name]

    def total(self, group):
        with self._lock:
            return sum(groups[group].total() for groups in self._counts.values())

    def missing(self):
        wanted = [(group, name) for group, names in _REQUIRED.items() for name in names]
        return [(model, *each) for model in self._counts for each in wanted if not self.counted(model, *each)]

    def fault(self, where, what):
        self.faults.append(f"{where}: {what}")
        if len(self.faults) <= _MOST_SHOWN:
            print(f"FAULT {where}: {what}", file=sys.stderr, flush=True)

    @contextmanager
    def noting_faults(self, where):
        try:
            yield
        except TimeoutError:
            self.fault(where, "a hang: no whole reply in time")
        except Exception as error:
            is_explained = isinstance(error, AssertionError) and error.args
            self.fault(where, error if is_explained else traceback.format_exc())

    def as_json(self):
        return {"faults": self.faults, "counts": self._counts, "figures": self.figures}

    def summary(self):
        lines = []
        for model, groups in self._counts.items():
            lines += [model, *(_row(group, groups[group]) for group in _REQUIRED)]
        lines += ["figures", *(_row(name, figures) for name, figures in sorted(self.figures.items()))]
        verdict = f"FAILED, with {len(self.faults)} faults" if self.faults else "passed"
        return "\n".join([*lines, *self.faults[:_MOST_SHOWN], verdict])


def _row(title, values):
    return f"  {title:<14}" + ", ".join(f"{name} {value}" for name, value in sorted(values.items()))
