"""One very long document: a kill halfway through its prefill, eight users at once, and a restart."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.knowledge_bases.rig import Rig, cached, running, say, small_model, words

_USERS = 8
_QUESTIONS = 200  # over which the front process's time is averaged


def measure(model: str, tokens: int, folder: Path, *, recurrent: bool) -> dict[str, float]:
    context = tokens * 5 // 4
    small = small_model(model, folder / "model", context, recurrent=recurrent)
    flags = ["--load-format", "dummy", "--cache-tokens", context, "--disk-cache", folder / "cache"]
    document = [say("system", words(tokens, 0))]
    pin: dict[str, object] = {"name": "manual", "messages": document, "keep": "disk"}
    with running(small, *flags) as rig:
        figures = {
            "engine at start-up, MiB": rig.peak_mib(),
            "computed before the kill": _kill_halfway(rig, pin),
        }
    with running(small, *flags) as rig:
        began = time.perf_counter()
        figures["the document's tokens"] = rig.post("/v1/prefixes", **pin)["tokens"]
        figures["the second post, s"] = time.perf_counter() - began
        figures["computed by it"] = rig.computed_tokens()
        figures |= {f"eight users, {name}": value for name, value in _ask_at_once(rig, 1).items()}
    with running(small, *flags) as rig:
        figures |= {
            f"after a restart, {name}": value for name, value in _ask_at_once(rig, 1 + _USERS).items()
        }
        for length in (tokens // 100, tokens // 10):
            rig.post("/v1/prefixes", name=str(length), messages=[say("system", words(length, 0))])
            figures[f"front end, {length:,} words by name, ms"] = _front_ms(rig, [], prefix=str(length))
        figures[f"front end, {tokens:,} words by name, ms"] = _front_ms(rig, [], prefix="manual")
        figures["front end, the same sent whole, ms"] = _front_ms(rig, document)
    return figures


def _kill_halfway(rig: Rig, pin: dict[str, object]) -> int:
    with rig.http.stream("POST", "/v1/prefixes", json=pin | {"stream": True}) as response:
        events = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))
        counts = (event["prompt_progress"] for event in events)
        processed = next(each["processed"] for each in counts if 2 * each["processed"] > each["total"])
        rig.engine.kill()
    return int(processed)


def _ask_at_once(rig: Rig, seed: int) -> dict[str, float]:
    before = rig.computed_tokens()
    with ThreadPoolExecutor(_USERS) as users:
        replies = list(
            users.map(
                lambda n: rig.chat([say("user", words(16, n))], prefix="manual"), range(seed, seed + _USERS)
            )
        )
    return {
        "tokens computed": rig.computed_tokens() - before,
        "fewest cached": min(map(cached, replies)),
        "loaded from disk": sum(reply["cache"]["disk"] for reply in replies),
        "the last first token, s": max(reply["seconds"] for reply in replies),
        "engine's peak, MiB": rig.peak_mib(),
    }


def _front_ms(rig: Rig, opening: list[dict[str, str]], **fields: str) -> float:
    """The front process's processor time for one question, reading ahead included."""
    rig.chat([*opening, say("user", "?")], **fields)
    before = sum(rig.front.cpu_times()[:2])
    for number in range(_QUESTIONS):
        rig.chat([*opening, say("user", words(8, 100 + number))], **fields)
    return 1000 * (sum(rig.front.cpu_times()[:2]) - before) / _QUESTIONS
